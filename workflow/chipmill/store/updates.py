"""The two changes that a whole store allows. A reader sees the old state or the new."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import numpy as np

from chipmill.errors import WorkError
from chipmill.model.arrays import Array
from chipmill.store import layout
from chipmill.store.layout import Layout
from chipmill.store.reading import Store, read_root
from chipmill.store.writing import ShardFile, disk_errors, write_json


def save_split(store: Store, codes: Array, how: dict[str, Any]) -> None:
    """Set the `split` column, and record how it was made.

    The root describes splits by their checksum. It learns the new one before the file is swapped
    and forgets the old one after, so whichever file is in place has its description.
    """
    array = Layout.in_one_file("split", "uint8", (len(store),), ("seq",))
    folder = store.path / array.path
    with disk_errors(store.path):
        folder.mkdir(exist_ok=True)
        write_json(folder / layout.METADATA, array.metadata())
        with closing(ShardFile(folder)) as file:
            file.write(codes.astype(np.uint8))
            checksum = file.seal(array, 0)
            root = _current_root(store)
            root["attributes"]["splits"][checksum] = how
            _save(store, root)
            file.move_to(store.path / array.file(0))
        root = _current_root(store)
        root["attributes"]["splits"] = {checksum: how}
        root["consolidated_metadata"]["metadata"][array.path] = array.metadata()
        _save(store, root)
    store.reload()


def save_statistics(store: Store, name: str, statistics: dict[str, Any]) -> None:
    """Set one entry of `attributes["statistics"]`."""
    with disk_errors(store.path):
        root = _current_root(store)
        root["attributes"]["statistics"][name] = statistics
        _save(store, root)
    store.reload()


def _current_root(store: Store) -> dict[str, Any]:
    root = read_root(store.path)
    if root["attributes"]["checksums"] != store.attributes["checksums"]:
        raise WorkError(f"{store.path} was replaced after it was opened. Open it again.")
    return root


def _save(store: Store, root: dict[str, Any]) -> None:
    whole = layout.root(root["attributes"], root["consolidated_metadata"]["metadata"])
    # A stray file at the root would make zarr warn; inside an array's folder it goes unseen.
    write_json(store.path / layout.METADATA, whole, store.path / "status")
