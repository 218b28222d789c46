"""The notebook's `.npz` files: one array of (row, y, x, band)."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from chipmill.datasets.formats.npy import open_array
from chipmill.datasets.importers.plan import Dataset, Fields, ImportOptions, Rows, file_stamp
from chipmill.datasets.importers.scanning import Scanner
from chipmill.errors import InputError, ReadError
from chipmill.model.fingerprint import fingerprint
from chipmill.model.schema import Field
from chipmill.progress import counted
from chipmill.rasters.images import MAX_IMAGE_BYTES

log = logging.getLogger(__name__)

_PIECE_BYTES = 2**23


@dataclass(frozen=True, slots=True)
class _Arrays:
    """Files whose rows follow one another."""

    paths: tuple[str, ...]
    name: str | None
    spans: tuple[range, ...] = ()
    sequential: ClassVar[bool] = True

    def part(self, spans: Sequence[range]) -> _Arrays:
        return replace(self, spans=tuple(spans))

    def key(self) -> str:
        return fingerprint([file_stamp(path) for path in self.paths])

    def pieces(self, fields: Fields) -> Iterator[Rows]:
        spec = fields["tensors"]
        step = max(1, _PIECE_BYTES // spec.row_bytes)
        edges = sorted(edge for span in self.spans for edge in (span.start, span.stop))
        row = 0
        for path in self.paths:
            # Rows that are done are read too: a zip's CRC covers the whole array.
            with open_array(path, self.name) as stream:
                end = row + stream.shape[0]
                while row < end:
                    stop = min(row + step, end, *(edge for edge in edges if edge > row))
                    values = stream.read(stop - row).reshape(-1, *spec.fixed_shape)
                    if any(row in span for span in self.spans):
                        if not np.isfinite(values).all():
                            log.warning("%s holds NaN or infinite values, which are kept.", path)
                        yield Rows(arrays={spec.name: values}, rows=len(values))
                    row = stop


def plan(sources: Sequence[Path], options: ImportOptions, scanner: Scanner) -> Dataset:
    paths = tuple(map(str, sources))
    counts, specs = zip(*(_describe(path, options.key) for path in paths), strict=True)
    for path, spec in zip(paths, specs, strict=True):
        if spec != specs[0]:
            raise InputError(
                f"{path} has rows of {spec.dtype} {spec.shape}, but {paths[0]} has "
                f"{specs[0].dtype} {specs[0].shape}. Import them to separate stores."
            )
    rows = sum(counts)
    return Dataset(
        rows=rows,
        reader=_Arrays(paths, options.key),
        fields=specs[:1],
        row_names=counts,
        table={} if options.table is None else _table(options.table, rows),
    )


def _describe(path: str, key: str | None) -> tuple[int, Field]:
    try:
        with open_array(path, key) as stream:
            shape, dtype = stream.shape, stream.dtype
    except ReadError as error:
        raise InputError(str(error)) from error
    if len(shape) not in (3, 4) or 0 in shape:
        raise InputError(f"{path} has the shape {shape}. Chips are (row, y, x, band).")
    spec = Field(name="tensors", dtype=dtype.name, shape=(*shape, 1)[1:4], nodata=0)
    if spec.row_bytes > MAX_IMAGE_BYTES:
        raise InputError(f"{path} has rows of the shape {spec.shape}. The limit is 1 GiB a row.")
    return shape[0], spec


def _table(source: Any, rows: int) -> dict[str, Any]:
    """Put the table's rows in the order of the array's."""
    from chipmill.samples.tables import read_seq, read_table

    table = read_table(source)
    seq, problems = read_seq(table)
    if problems:
        raise InputError(*problems)
    if not len(table) or (not table.named("SEQ") and len(table) != rows):
        raise InputError(
            f"{table.source} has {counted(len(table), 'row')}, and the array has {rows:,}. Give "
            "the table that it was made from, or add a SEQ column."
        )
    if seq.max() >= rows:
        raise InputError(
            f"{table.where(int(seq.argmax()))}: SEQ is {seq.max():,}, but the array's rows are 0 "
            f"to {rows - 1:,}. Give the table that it was made from."
        )
    if len(table) < rows:
        log.warning("%s describes %d of the array's %d rows.", table.source, len(table), rows)
    order = np.full(rows, -1)
    order[seq] = np.arange(len(seq))
    placed = table.columns.take(pa.array(order, mask=order < 0))
    return dict(zip(placed.column_names, placed.columns, strict=True))
