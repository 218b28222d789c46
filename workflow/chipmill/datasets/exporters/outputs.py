"""Exporting a store so that the output appears whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from chipmill.datasets.exporters import arrays, geotiffs, records, tables
from chipmill.datasets.exporters.selection import select
from chipmill.errors import InputError
from chipmill.model.arrays import Ints
from chipmill.store.reading import Store
from chipmill.store.writing import check_space, disk_errors, replacing, sync, unique

_FILES = ("npz", "npy", "parquet", "gpkg")
_FORMATS = (*_FILES, "tfrecord", "geotiff")


def export(
    store: Store | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    split: str | None = None,
    rows: Sequence[int] | Ints | None = None,
    fields: Sequence[str] | None = None,
    records_per_file: int = 500,
    overwrite: bool = False,
) -> Path:
    """Write a store, or some of it, for other programs. Memory use is bounded.

    `out` is a `.npz`, `.npy`, `.parquet` or `.gpkg` file, or a folder for the `format` "tfrecord"
    or "geotiff". `split` and `rows` (SEQ numbers) choose rows; `fields` chooses arrays.
    """
    store = store if isinstance(store, Store) else Store(store)
    target = _target(out, store)
    kind = _format(format, target)
    if records_per_file < 1:
        raise InputError(f"--records-per-file must be at least 1, not {records_per_file}.")
    selection = select(store, split=split, rows=rows, fields=fields)
    if kind in _FILES:
        _check_file(target, overwrite)
    else:
        _check_folder(target, (records if kind == "tfrecord" else geotiffs).FILE_NAMES, overwrite)
        selection = selection.with_pixels()
    held = tables.vectors(selection) if kind in ("parquet", "gpkg") else selection.names
    check_space(target, sum(map(selection.nbytes, held)))
    with disk_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if kind in ("npz", "npy"):
            with replacing(target) as path:
                (arrays.write_npz if kind == "npz" else arrays.write_npy)(selection, path)
        elif kind == "parquet":
            with replacing(target) as path:
                tables.write_parquet(selection, path)
        elif kind == "gpkg":
            # GDAL wants the suffix, and keeps a journal beside the file.
            with tempfile.TemporaryDirectory(".tmp", ".", target.parent) as scratch:
                tables.write_package(selection, path := Path(scratch, "rows.gpkg"), "rows")
                sync(path)
                path.replace(target)
        else:
            with _replacing_folder(target) as folder:
                if kind == "tfrecord":
                    records.write_records(selection, folder, records_per_file)
                else:
                    geotiffs.write_geotiffs(selection, folder)
    return target


def _target(out: str | os.PathLike[str], store: Store) -> Path:
    if "://" in str(out):
        raise InputError("The output of an export must be a path, not a URL.")
    target = Path(out).expanduser().resolve()
    if target.is_relative_to(store.path):
        raise InputError(f"{target} is inside the store. Choose another output.")
    parent = next((folder for folder in target.parents if os.path.exists(folder)), target)  # noqa: PTH110
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {target}: {parent} is not a folder that you may write in.")
    return target


def _format(given: str | None, target: Path) -> str:
    suffix = target.suffix.lower().removeprefix(".")
    kind = suffix if given is None else given.lower()
    if given is None and kind not in _FILES:
        raise InputError(
            f"{target}: name a .npz, .npy, .parquet or .gpkg file, or a folder with --format "
            "tfrecord or geotiff."
        )
    if kind not in _FORMATS:
        raise InputError(f"There is no format {given!r}. Choose from: {', '.join(_FORMATS)}.")
    if suffix in _FILES and suffix != kind:
        raise InputError(f"{target} is named as .{suffix}, but the format is {kind}. Change one.")
    return kind


def _check_file(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_file():
        raise InputError(f"{target} exists and is not a file. Choose another output.")
    if target.exists() and not overwrite:
        raise InputError(f"{target} exists. Choose another output, or pass --overwrite.")


def _check_folder(target: Path, ours: str, overwrite: bool) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise InputError(f"{target} exists and is not a folder. Choose another output.")
    if os.path.ismount(target) or target == Path.cwd():
        raise InputError(f"{target} cannot be renamed. Export to a new folder inside it.")
    for entry in target.iterdir():
        if not re.fullmatch(ours, entry.name) or not entry.is_file():
            raise InputError(
                f"{target} holds {entry.name}, which is no part of such an export, so it is "
                "never replaced. Choose a new folder."
            )
    if any(target.iterdir()) and not overwrite:
        raise InputError(f"{target} holds an earlier export. Choose another, or pass --overwrite.")


@contextmanager
def _replacing_folder(target: Path) -> Iterator[Path]:
    new, old = (unique(target.parent, f"{target.name[:100]}.") for _ in range(2))
    new.mkdir()
    try:
        yield new
        for entry in (*new.iterdir(), new):
            sync(entry)
        if target.exists():
            target.rename(old)
        new.rename(target)
        sync(target.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)
