"""Listing an archive's folders."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from chipmill.catalogs.layouts import Report
from chipmill.catalogs.names import RESOLUTION_FOLDER
from chipmill.model.scene import File

_STORES = (".zarr", ".zarr.partial")


def is_ignored(name: str) -> bool:
    """Tell hidden files, a Mac's litter and chipmill's own stores."""
    hidden = name.startswith(".") and name != "."
    return hidden or name == "__MACOSX" or name.endswith(_STORES)


def walk(top: Path, report: Report, *, deep: bool = True) -> Iterator[tuple[Path, list[File]]]:
    """Yield each folder once with its files, in a fixed order.

    Links are followed last, so that a folder goes by its own name if it has one under `top`.
    Unless `deep`, only folders such as `R10m` are entered.
    """
    seen = set()
    folders: list[Path] = [top]
    links: list[Path] = []
    while folders or links:
        folder = (folders or links).pop()
        try:
            facts = folder.stat()
            if (facts.st_dev, facts.st_ino) in seen:
                continue
            seen.add((facts.st_dev, facts.st_ino))
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            report(f"{folder}: passed over: {error.strerror}.")
            continue
        if folder.name.upper().endswith(".SAFE") and not entries:
            report(f"{folder}: passed over: it is empty.")
        files = []
        for entry in entries:
            if is_ignored(entry.name):
                if entry.name.startswith("S2") and "_MSIL" in entry.name:
                    report(f"{entry.path}: passed over: products in Zarr are not read.")
            elif not _is_folder(entry):
                files.append(File(location=entry.path))
                if entry.name.endswith(".SAFE"):
                    report(f"{entry.path}: passed over: it is a file or a broken link.")
            elif deep or RESOLUTION_FOLDER.fullmatch(entry.name):
                (links if entry.is_symlink() else folders).append(Path(entry.path))
        yield folder, files


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
