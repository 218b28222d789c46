"""Bring text in any usual encoding to UTF-8."""

from __future__ import annotations

import codecs
import logging
import re
import shutil
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from chipmill.errors import InputError
from chipmill.formats.tables.unpack import first_bytes

log = logging.getLogger(__name__)

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NON_LATIN = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "cp950", "gb18030"]


def _western(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("chipmill-western", _western)


def from_wide(path: Path, source: str, scratch: Callable[[], Path]) -> Path:
    """Convert UTF-16 and UTF-32, refuse what is not text, and pass anything else through."""
    head = first_bytes(path, 4096)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if not encoding and max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    if encoding:
        try:
            return _convert(path, scratch(), encoding, "strict")
        except UnicodeError as error:
            raise InputError(
                f"{source} starts as {encoding.upper()} text but is cut short or damaged "
                f"({error}). Save it again as UTF-8."
            ) from error
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", head)) > max(2, len(head) / 50):
        raise InputError(
            f"{source} is not a table that can be read. Give CSV, TSV, xlsx, Parquet, GeoJSON, "
            "GeoPackage or a Shapefile's .shp."
        )
    return path


def from_legacy(path: Path, source: str, scratch: Callable[[], Path]) -> Path:
    """Convert a file that proved not to be UTF-8, and say what it was taken for."""
    with path.open("rb") as file:
        sample = b"".join(islice((line for line in file if not _is_utf8(line)), 2000))[: 2**18]
    encoding = _non_latin_encoding(sample)
    log.warning(
        "%s is not UTF-8, and was read as %s. If its names look wrong, save it as UTF-8.",
        source,
        encoding or "Windows-1252",
    )
    # Falling back byte by byte also reads a file that was joined from UTF-8 and Western parts.
    return _convert(path, scratch(), encoding or "utf-8", "chipmill-western")


def _non_latin_encoding(sample: bytes) -> str | None:
    # Accents come singly among ASCII letters, where statistics choose badly between code pages.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if sum(len(run) for run in runs if len(run) > 2) * 3 <= sum(map(len, runs)):
        return None
    from charset_normalizer import from_bytes

    words = b" ".join(re.findall(rb"[\x80-\xff][ @-{}~\x80-\xff]*", sample))
    best = from_bytes(words, cp_isolation=_NON_LATIN).best()
    return best.encoding if best else None


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode()
    except UnicodeDecodeError:
        return False
    return True


def _convert(path: Path, folder: Path, encoding: str, errors: str) -> Path:
    target = folder / path.name
    with (
        path.open(encoding=encoding, errors=errors, newline="") as text,
        target.open("w", encoding="utf-8", newline="") as out,
    ):
        shutil.copyfileobj(text, out)
    return target
