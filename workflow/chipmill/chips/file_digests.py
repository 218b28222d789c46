"""Digests of source files, by which an append tells a changed file from a copied or touched one."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from chipmill.errors import InputError, bullets
from chipmill.model.fingerprint import fingerprint
from chipmill.model.scene import File, Scene
from chipmill.pipeline.layer_work import LayerWork
from chipmill.pipeline.plan.plans import Plan
from chipmill.store.reading import Store

# Reading whole files would cost more than cutting them, so a digest covers evenly spaced pieces.
_PIECES, _PIECE_BYTES = 8, 2**11


def digests_after(work: LayerWork, previous: Store | None, *, appends: bool) -> dict[str, str]:
    """Return the digests of the files that a layer's rows come from, once `work` is stored."""
    digests = dict(_saved(previous, work.layer.name)) if previous is not None else {}
    used = set(np.unique(work.selection.picks.scene[work.used]).tolist())
    for number, scene in enumerate(work.plan.scenes):
        if number not in used and (appends or previous is None):
            continue
        for key, file in _files(scene).items():
            is_needed = number in used or key in digests
            if is_needed and (digest := _digest(file)):
                digests[key] = digest
    return digests


def require_unchanged_files(store: Store, plan: Plan) -> None:
    """Refuse an append that opens another version of a file that gave the old rows pixels."""
    changed: set[str] = set()
    for layer in plan.layers:
        saved = _saved(store, layer.layer.name)
        for scene in layer.scenes:
            for key, file in _files(scene).items():
                if key in saved and _digest(file) not in (saved[key], None):
                    changed.add(str(file))
    if changed:
        raise InputError(
            f"These files have changed since {store.path} was cut:\n{bullets(sorted(changed))}\n"
            "New rows would not match the old ones. Restore the files, or first run the command "
            "that made the store again without --append, and then append."
        )


def _saved(store: Store, layer: str) -> Mapping[str, str]:
    saved: Mapping[str, str] = store.run.get("file_digests", {}).get(layer, {})
    return saved


def _files(scene: Scene) -> dict[str, File]:
    """Return a scene's files, each by a key that stays the same if its folder moves."""
    files = {}
    rasters = [] if scene.unreadable else [x for whole in scene.rasters for x in whole.files]
    # A cube is left out, since its file is meant to gain dates.
    for raster in (x for x in rasters if not x.selector):
        file, corner = raster.file, (raster.grid.west, raster.grid.north)
        # Only digests of one kind can be compared.
        kind = file.checksum.algorithm if file.checksum else "size" if file.remote else "pieces"
        files[fingerprint(scene.id, str(file).rpartition("/")[2], corner, kind)] = file
    return files


def _digest(file: File) -> str | None:
    """Return text that differs only if the file's bytes do, or None if there is no cheap way."""
    if file.checksum:
        return file.checksum.hexdigest.lower()
    if file.remote:
        return str(file.pin.size) if file.pin else None
    if file.member is not None:
        return None
    try:
        with Path(file.location).open("rb", buffering=0) as stream:
            size = os.fstat(stream.fileno()).st_size
            digest = hashlib.blake2b(str(size).encode(), digest_size=8)
            for number in range(_PIECES):
                start = max(0, size - _PIECE_BYTES) * number // (_PIECES - 1)
                digest.update(os.pread(stream.fileno(), _PIECE_BYTES, start))
    except OSError:
        return None
    return digest.hexdigest()
