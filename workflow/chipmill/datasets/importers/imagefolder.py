"""A folder for each class, with or without a folder for each split above them."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chipmill.datasets.importers import sources as files
from chipmill.datasets.importers.pictures import ImageRow, plan_pictures, scan_images
from chipmill.datasets.importers.plan import GRID, Dataset, ImportOptions, RowReader, faults_of
from chipmill.datasets.importers.scanning import Scanner
from chipmill.errors import InputError
from chipmill.model.schema import Split
from chipmill.rasters.folders import is_folder
from chipmill.rasters.images import SUFFIXES

log = logging.getLogger(__name__)


class _Image(NamedTuple):
    path: str
    name: str  # from the top of the dataset
    parent: str  # the folder that holds its class folder
    label: str | None
    split: Split | None


def plan(sources: Sequence[Path], options: ImportOptions, scanner: Scanner) -> Dataset:
    strays: list[str] = []
    images = [image for source in sources for image in _find(source, len(sources) > 1, strays)]
    if not images:
        raise InputError(
            f"{sources[0]} holds no images ({', '.join(SUFFIXES)}). Give the folder that holds "
            "a folder for each class."
        )
    if any(image.label for image in images):
        strays += [image.path for image in images if not image.label]
        images = [image for image in images if image.label]
    passed_over = files.report_strays(strays)
    headers = scan_images(scanner, ["image"], [(image.path,) for image in images])
    pictures = plan_pictures(headers, lambda row, _: images[row].path, options.resize)
    rows = [
        pictures.faults.get(n) or ImageRow((image.path,), options.resize)
        for n, image in enumerate(images)
    ]
    columns, table = pictures.columns, {"file": [files.printable(image.name) for image in images]}
    classes = {}
    if images[0].label:
        table["class"] = _class_names(images)
        classes["label"] = sorted(set(table["class"]))
        ids = {name: n for n, name in enumerate(classes["label"])}
        columns["label"] = np.array([ids[name] for name in table["class"]], np.int32)
    else:
        log.warning("%s has no class folders, so the rows have no labels.", sources[0])
    return Dataset(
        rows=len(rows),
        reader=RowReader(rows),
        fields=pictures.fields,
        row_names=table["file"],
        faults=faults_of(rows),
        ragged_bytes=pictures.ragged_bytes,
        notes=GRID,
        columns=columns,
        table=table,
        classes=classes,
        split=files.split_codes([image.split for image in images]),
        passed_over=passed_over,
    )


def _find(source: Path, several: bool, strays: list[str]) -> Iterator[_Image]:
    top = len(os.path.join(source.parent if several else source, ""))  # noqa: PTH118
    for folder, split in _split_folders(source, several, strays):
        for entry in files.entries(folder):
            is_class = _is_plain_folder(entry)
            for file in files.files_under(entry.path) if is_class else [entry]:
                if files.is_hidden(file.name) or not file.name.lower().endswith(SUFFIXES):
                    strays.append(file.path)
                else:
                    label = entry.name if is_class else None
                    yield _Image(file.path, file.path[top:], folder, label, split)


def _is_plain_folder(entry: os.DirEntry[str]) -> bool:
    return is_folder(entry) and not files.is_hidden(entry.name)


def _split_folders(
    source: Path, several: bool, strays: list[str]
) -> list[tuple[str, Split | None]]:
    entries = files.entries(source)
    folders = [entry for entry in entries if _is_plain_folder(entry)]
    splits = {e.path: split for e in folders if (split := files.split_named(e.name)) is not None}
    # `train` may be a class among `bus` and `tram`. A split holds folders, or has only its like.
    nested = any(_is_plain_folder(entry) for path in splits for entry in files.entries(path))
    if not splits or not (nested or len(splits) == len(folders)):
        return [(str(source), files.split_named(source.name) if several else None)]
    for entry in entries:
        if entry.path not in splits:
            inside = files.files_under(entry.path) if _is_plain_folder(entry) else [entry]
            strays += [file.path for file in inside]
    return [(path, splits[path]) for path in sorted(splits, key=splits.__getitem__)]


def _class_names(images: Sequence[_Image]) -> list[str]:
    """Give `Forest` and `forest` one name, unless they lie side by side."""
    folders = {(image.parent, str(image.label)): None for image in images}
    keys = {name: unicodedata.normalize("NFC", name).casefold() for _, name in folders}
    siblings = Counter((parent, keys[name]) for parent, name in folders)
    distinct = {key for (_, key), count in siblings.items() if count > 1}
    first: dict[str, str] = {}
    names = {}
    for name, key in keys.items():
        names[name] = files.printable(name if key in distinct else first.setdefault(key, name))
    return [names[str(image.label)] for image in images]
