"""Split a text table into cells with cuDF."""

from __future__ import annotations

import importlib.util
import logging
from pathlib import Path

import pyarrow as pa

from chipmill.samples.tables.dialect import Dialect

log = logging.getLogger(__name__)


def parse_on_gpu(path: Path, dialect: Dialect) -> pa.Table | None:
    """Return what `parse_on_cpu` would, or None to leave the file to it."""
    if importlib.util.find_spec("cudf") is None:
        return None
    try:
        rows = plain_rows(path, dialect)
        if not rows:
            log.info("The table's quoting or layout needs the CPU reader, so cuDF is not used")
            return None
        return _read_with_cudf(path, dialect, rows)
    except Exception as error:  # A missing driver or a full card can raise almost anything.
        log.warning("cuDF could not read the table (%s), so the CPU reads it.", error)
        return None


def plain_rows(path: Path, dialect: Dialect) -> int:
    """Count the rows if each line is one full row without quotes; otherwise return 0.

    cuDF pads and cuts ragged rows in silence, and has its own rules for stray quotes.
    """
    separator = dialect.separator.encode()
    row = separator * (dialect.width - 1) + b"\n"
    ordinary = bytes(set(range(256)) - set(separator + b'"\r\n\0'))
    rows = 0
    with path.open("rb") as file:
        above = file.read(dialect.offset).replace(b"\r\n", b"\n")
        if dialect.width < 2 or b'"' in above or b"\r" in above:
            return 0
        while block := file.read(2**22) + file.readline():
            block = block if block.endswith(b"\n") else block + b"\n"
            marks = block.replace(b"\r\n", b"\n").translate(None, ordinary)
            if marks != row * (len(marks) // len(row)):
                return 0
            rows += len(marks) // len(row)
    return rows


def _read_with_cudf(path: Path, dialect: Dialect, rows: int) -> pa.Table:
    import cudf

    names = [str(index) for index in range(dialect.width)]
    frame = cudf.read_csv(
        str(path),
        sep=dialect.separator,
        header=None,
        names=names,
        skiprows=dialect.first_line - 1,
        dtype=dict.fromkeys(names, "str"),
        na_filter=False,
        compression=None,
    )
    cells = frame.fillna("").to_arrow(preserve_index=False)
    cells = pa.table([cells[name].cast(pa.string()) for name in names], names=names)
    cells.validate(full=True)
    if cells.num_rows != rows:
        raise ValueError(f"it found {cells.num_rows:,} rows in {rows:,} lines")
    return cells
