"""Checking every byte of a store against its checksums."""

from __future__ import annotations

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chipmill import progress
from chipmill.errors import WorkError, bullets
from chipmill.store import layout
from chipmill.store.reading import Store, own_nodes, read_root

_READERS = 4


def verify(store: Store) -> int:
    """Return the number of bytes checked, or raise WorkError naming each damaged file."""
    faults = [
        f"{name}/{layout.METADATA} is missing or differs from the root's copy"
        for name, node in own_nodes(read_root(store.path)).items()
        if not _holds(store.path / name / layout.METADATA, node)
    ]
    if store.split_id not in (None, *store.attributes["splits"]):
        faults.append("split does not match its checksum")
    faults += damaged_files(store)
    if faults:
        raise WorkError(
            f"{store.path} is damaged:\n{bullets(faults)}\n"
            "Restore it from a copy, or make it again with --overwrite."
        )
    return sum(_sizes(store))


def damaged_files(store: Store) -> list[str]:
    """Read every data file but the split's, and name those that do not match their checksums."""
    checksums, sizes, faults = _checksums(store), _sizes(store), []
    with progress.phase("Verifying", sum(sizes)) as advance, ThreadPoolExecutor(_READERS) as pool:
        found = pool.map(file_checksum, (store.path / name for name in checksums))
        for name, size, checksum in zip(checksums, sizes, found, strict=True):
            if checksum != checksums[name]:
                faults.append(f"{name}{_rows_of(store, name)} does not match its checksum")
            advance(size)
    return faults


def _checksums(store: Store) -> dict[str, str]:
    found = dict(store.attributes["checksums"])
    for added in store.attributes.get("added", {}).values():
        found |= added["checksums"]
    return found


def _sizes(store: Store) -> list[int]:
    return [(store.path / name).stat().st_size for name in _checksums(store)]


def _holds(path: Path, expected: object) -> bool:
    try:
        return json.loads(path.read_bytes()) == expected
    except (OSError, ValueError):
        return False


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _rows_of(store: Store, file: str) -> str:
    name, _, key = file.partition("/")
    if name not in store.fields or store.fields[name].ragged:
        return ""
    array, shard = store[name].layout, int(key.split(".")[1])
    first = shard * array.shard_rows
    return f" (rows {first:,} to {first + array.rows_in(shard) - 1:,})"
