"""Zarr 2 and 3, in a folder or behind a URL. zarr decodes the chunks."""

from __future__ import annotations

import base64
import json
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import StorePath

from chipmill.errors import InputError, ReadError
from chipmill.io import files, folders, network
from chipmill.io.cubes.protocol import Cube, Variable
from chipmill.io.ranges import Damaged
from chipmill.io.remote import RemoteBytes
from chipmill.io.zarr_storage import Storage
from chipmill.model.arrays import Array
from chipmill.model.fingerprint import fingerprint
from chipmill.model.scene import File

Json = dict[str, Any]

_MOST_METADATA_BYTES, _MOST_CHUNK_BYTES = 2**26, 2**30
_DOCUMENTS = "zarr.json", ".zarray", ".zattrs", ".zgroup"
# S3 returns this status for a missing key, if the bucket may not be listed.
_FORBIDDEN = 403
_BLOSC_HEADER = 16


class _Files(Storage):
    """The files of a Zarr group. By Zarr's rules, a chunk without a file holds the fill value."""

    def __init__(self, root: File) -> None:
        super().__init__()
        self._root = root
        self._shards: dict[str, RemoteBytes] = {}
        self._indexes: dict[str, bytes] = {}
        self.blosc_folders: tuple[str, ...] = ()  # the folders of Blosc-compressed arrays
        self.versions: list[str] = []  # the Last-Modified time of each remote document read

    def file(self, key: str) -> File:
        root = self._root
        path, mark, query = root.location.partition("?") if root.remote else (root.location, "", "")
        return File(location=f"{path.rstrip('/')}/{key}{mark}{query}", access=root.access)

    def document(self, key: str) -> Json | None:
        if not (file := self.file(key)).remote:
            data = files.read_small(file, _MOST_METADATA_BYTES) if _exists(file) else None
        else:
            reply = network.request(file, {}, _MOST_METADATA_BYTES, absent=(_FORBIDDEN, 404))
            data = reply.body if reply.status == 200 else None
            self.versions += [reply.headers.get("Last-Modified", "")] if data else []
        try:
            return None if data is None else dict(json.loads(data))
        except (ValueError, TypeError):
            raise Damaged(f"its {key} is not valid JSON") from None

    def read(self, key: str, span: slice | None = None) -> bytes | None:
        data = self._read(key, span)
        # Blosc trusts the length in a chunk's header, and would read past a truncated chunk's end.
        if data is None or not key.startswith(self.blosc_folders):
            return data
        if len(data) < _BLOSC_HEADER or int.from_bytes(data[12:16], "little") > len(data):
            raise Damaged(f"its chunk {key} is cut off")
        return data

    def _read(self, key: str, span: slice | None) -> bytes | None:
        if not (file := self.file(key)).remote:
            if not _exists(file):
                return None
            with files.open_bytes(file) as source:
                return _span_of(source, span or slice(None))
        if span is None:
            reply = network.request(file, {}, _MOST_CHUNK_BYTES, absent=(404,))
            if reply.status != 404 and reply.body is None:
                raise Damaged(f"its chunk {key} is too large")
            return None if reply.status == 404 else reply.body
        try:
            shard = self._shards[key] = self._shards.get(key) or RemoteBytes(file)
        except ReadError:
            if network.request(file, {"Range": "bytes=0-0"}, 1, absent=(404,)).status == 404:
                return None
            raise
        if span.start >= 0:
            return _span_of(shard, span)
        # zarr asks for a shard's index again with each of its chunks.
        self._indexes[key] = self._indexes.get(key) or _span_of(shard, span)
        return self._indexes[key]


def _exists(file: File) -> bool:
    """Tell whether a local file exists. A broken link counts, so that reading it fails."""
    try:
        Path(file.location).lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _span_of(source: files.Bytes, span: slice) -> bytes:
    start, stop, _ = span.indices(source.size)
    return source.read(start, stop - start)


class ZarrCube(Cube):
    def __init__(self, file: File) -> None:
        self.file, self._files = file, _Files(file)
        self._arrays: dict[str, Any] = {}
        self._documents: dict[str, Json | None] = {}
        self._is_consolidated = False
        root = self._document("zarr.json")
        self._is_v3 = root is not None
        if root and (nodes := (root.get("consolidated_metadata") or {}).get("metadata")):
            self._documents |= {f"{path}/zarr.json": node for path, node in nodes.items()}
            self._is_consolidated = True
        elif not root and (consolidated := self._document(".zmetadata")):
            self._documents, self._is_consolidated = consolidated["metadata"], True
        elif not root and not self._document(".zgroup"):
            if file.remote:
                # This raises the server's own refusal, if it gave one.
                network.request(self._files.file("zarr.json"), {}, 1, absent=(404,))
                raise files.damaged(file, "the server has no Zarr group there")
            raise InputError(
                f"{file}: it is not a Zarr group. Give the folder that holds the arrays."
            )
        # A server lists no chunks, so only the metadata can show that a remote cube has changed.
        versions = self._files.versions
        self.stamp = fingerprint(self._documents, versions) if file.remote else files.stamp(file)

    def _document(self, key: str) -> Json | None:
        if key not in self._documents and not self._is_consolidated:
            self._documents[key] = self._files.document(key)
        return self._documents.get(key)

    def paths(self) -> list[str]:
        if self._is_consolidated:
            nodes = {key.rpartition("/")[0] for key in self._documents}
            return sorted(path for path in nodes if path and self._metadata(path))
        return [] if self.file.remote else self._arrays_under("")

    def _arrays_under(self, group: str) -> list[str]:
        paths = []
        for entry in sorted(folders.listing(Path(self.file.location, group)), key=lambda x: x.name):
            if self._metadata(path := f"{group}{entry.name}"):
                paths.append(path)
            elif entry.is_dir(follow_symlinks=False):
                paths += self._arrays_under(f"{path}/")
        return paths

    def _metadata(self, path: str) -> Json | None:
        if {"", ".", ".."} & {*path.split("/")}:
            return None
        node = self._document(f"{path}/{'zarr.json' if self._is_v3 else '.zarray'}")
        return node if node and "shape" in node else None

    def attributes(self, group: str) -> Mapping[str, Any]:
        node = self._document(f"{group}/{'zarr.json' if self._is_v3 else '.zattrs'}".lstrip("/"))
        return ((node or {}).get("attributes") if self._is_v3 else node) or {}

    def variable(self, path: str) -> Variable | None:
        if (metadata := self._metadata(path)) is None:
            return None
        array, attributes = self._array(path), dict(self.attributes(path))
        fill = attributes.get("_FillValue")
        if not self._is_v3 and metadata.get("fill_value") is not None:
            attributes["_FillValue"] = np.asarray(array.fill_value).item()
        elif isinstance(fill, str) and fill.endswith("=") and array.dtype.kind == "f":
            # xarray writes a float's bytes, since JSON has no NaN.
            (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
        axes = metadata.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
        return Variable(
            path=path,
            axes=tuple(map(str, axes or [""] * array.ndim)),
            shape=array.shape,
            chunks=array.chunks,
            dtype=array.dtype,
            attributes=attributes,
        )

    def _array(self, path: str) -> Any:
        if path not in self._arrays:
            metadata = {**(self._metadata(path) or {}), "attributes": {}}
            if "pickle" in json.dumps(metadata | {"dimension_names": None}):
                raise InputError(
                    f"{self.file}: {path} is stored as pickles, which can run any code. Save it "
                    "with another codec."
                )
            outermost = metadata.get("compressor") or (metadata.get("codecs") or [{}])[-1]
            if "blosc" in str(outermost.get("id") or outermost.get("name")):
                self._files.blosc_folders += (f"{path}/",)
            self._arrays[path] = zarr.Array.from_dict(StorePath(self._files, path), metadata)
        return self._arrays[path]

    def read(self, variable: Variable, region: Sequence[slice]) -> Array:
        return np.asarray(self._array(variable.path)[tuple(region)])

    def chunks_version(self, variable: Variable) -> str | None:
        if self.file.remote:
            return ""
        top = Path(self.file.location, variable.path)
        paths = sorted(Path(folder, name) for folder, _, names in os.walk(top) for name in names)
        if all(path.name in _DOCUMENTS for path in paths):
            return None
        return fingerprint([files.stamp(File(location=str(path))) for path in paths])
