"""A prediction as a table: a line for each sample, with the user's columns and the outputs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from chipmill.convert.exporters import sample_tables
from chipmill.convert.exporters.sample_tables import METADATA_KEY, Geometry
from chipmill.errors import InputError
from chipmill.inference.gaps import Imagery
from chipmill.inference.models import Outputs
from chipmill.inference.task import Finisher
from chipmill.maps.blending import covered
from chipmill.model.arrays import Array, Ints
from chipmill.model.arrow import from_numpy
from chipmill.model.frames import Frames
from chipmill.model.projection import projected
from chipmill.pipeline.plan.plans import Plan
from chipmill.progress import counted, phase
from chipmill.store.verify import file_checksum
from chipmill.store.writing import replacing, write_json

_BATCH_BYTES, _BATCH_LINES = 2**26, 2**18
_VALID_FRACTION, _CLASS, _CLASS_NAME = "valid_fraction", "predicted_class", "predicted_name"
_CLOUD_FRACTION, _ACQUIRED = "cloud_fraction", "acquired"


@dataclass(frozen=True, slots=True)
class TablePart:
    """A record for each of a region's samples that has imagery, in order of SEQ."""

    records: Array

    def save(self, path: Path, scratch: Path) -> None:
        with replacing(path, scratch) as new, new.open("wb") as file:
            np.save(file, self.records)


class TableOutput:
    """The table's batches are also added to `kept`."""

    def __init__(
        self,
        plan: Plan,
        frames: Frames,
        outputs: Outputs,
        *,
        classes: bool,
        kept: list[pa.Table] | None,
    ) -> None:
        self._samples, self._recipe, self._frames = plan.samples, plan.recipe, frames
        self._point_of = plan.samples.by_seq(np.arange(len(plan.samples.seq)), -1)
        are_scores, count = np.dtype(outputs.dtype).kind == "f", outputs.shape[-1]
        self._scores = outputs if classes and are_scores else None
        self._outputs, self._kept = outputs.most_likely() if self._scores else outputs, kept
        self._is_class = bool(self._scores) or (not are_scores and count == 1)
        self._names = [_CLASS] if self._is_class else _output_names(outputs)
        dtype = np.promote_types(self._outputs.dtype, "int32") if self._scores else outputs.dtype
        values = dtype, (len(self._names),)
        facts = [("seq", "i8"), ("fraction", "f4"), ("cloud", "f4"), ("acquired", "M8[s]")]
        self._record = np.dtype([*facts, ("is_predicted", "?"), ("values", *values)])
        self._has_one_date = all(plan.recipe.steps_of(x) == 1 for x in plan.recipe.layers)
        self._predicted = 0

    def finisher(self, seq: Ints) -> Finisher:
        return partial(_records, self._record, seq, self._pixels(seq), self._scores)

    def _pixels(self, seq: Ints) -> Ints:
        """Return the row and the column of each sample's own pixel in its chip."""
        samples, frames, size = self._samples, self._frames[seq], self._recipe.size
        x, y = samples.x[self._point_of[seq]], samples.y[self._point_of[seq]]
        crs = frames.systems[frames.system[0]]
        x, y = projected(samples.crs or crs, crs, x, y)
        pixels = np.floor(
            [(frames.north - y) / frames.pixel_height, (x - frames.west) / frames.pixel_width]
        )
        # A sample in its tile's CRS cannot be placed on a warped chip, but is at its centre.
        return np.where(((pixels >= 0) & (pixels < size)).all(axis=0), pixels, size // 2).astype(
            int
        )

    @staticmethod
    def is_whole(part: Path) -> bool:
        try:
            np.load(part, "r")
        except (OSError, EOFError, ValueError):
            return False
        return True

    def write(self, parts: Sequence[Path], out: Path, about: Mapping[str, str]) -> str:
        sample_tables.write_lines(self._batches(parts, about), out, self._geometry, self._kept)
        if out.suffix.lower() != ".parquet":
            write_json(_note_of(out), {"key": about["key"], "sha256": file_checksum(out)})
        count = len(self._samples.seq)
        done = f"Wrote {out}: {counted(count, 'line')}"
        if empty := count - self._predicted:
            return f"{done}, of which {empty:,} had cloud or no imagery, and so no prediction."
        return f"{done}."

    def _geometry(self) -> Geometry:
        samples, shapes = self._samples, self._samples.shapes
        if shapes is None:
            shapes = np.asarray(shapely.points(samples.x, samples.y))
            shapes[np.isnan(samples.x)] = None
        return Geometry(layer="predictions", shapes=shapes, crs=str(samples.crs))

    def _batches(
        self, parts: Sequence[Path], about: Mapping[str, str]
    ) -> Iterator[tuple[Ints, pa.Table]]:
        samples = self._samples
        ours = ["seq", _VALID_FRACTION, _CLOUD_FRACTION, _ACQUIRED, _CLASS_NAME, *self._names]
        own = sample_tables.users_columns(samples, ours)
        if self._recipe.stride:
            lon, lat = self._frames.centres(self._recipe.size, self._recipe.size)
            own = {"center_lon": from_numpy(lon), "center_lat": from_numpy(lat)}
        metadata = {METADATA_KEY: json.dumps({**about, "kind": "predictions", "version": 1})}
        order = np.argsort(samples.seq)
        step = min(_BATCH_LINES, _BATCH_BYTES // self._record.itemsize + 1)
        spans = {part: _span(part) for part in parts}
        with phase("Writing the table", len(order)) as advance:
            for points in np.split(order, range(step, len(order), step)):
                seq, rows = samples.seq[points], from_numpy(points)
                near = [x for x, (low, high) in spans.items() if low <= seq[-1] and high >= seq[0]]
                columns = {"seq": from_numpy(seq)} | {n: x.take(rows) for n, x in own.items()}
                yield points, pa.table(columns | self._columns(seq, near), metadata=metadata)
                advance(len(points))
        if not self._predicted:
            raise InputError(
                "No sample has imagery that is free of cloud, so no table is written. Widen "
                "--dates, or give --composite median. If the model is meant to see cloud, give "
                "--cloud-classes none."
            )

    def _columns(self, seq: Ints, parts: Sequence[Path]) -> dict[str, pa.Array]:
        records = np.zeros(len(seq), self._record)
        for part in parts:
            saved = np.load(part, "r")
            own = saved[slice(*np.searchsorted(saved["seq"], (seq[0], seq[-1] + 1)))]
            records[np.searchsorted(seq, own["seq"])] = own
        has_imagery, is_predicted, columns = records["fraction"] > 0, records["is_predicted"], {}
        self._predicted += int(is_predicted.sum())
        nodata = self._outputs.nodata
        for name, values in zip(self._names, records["values"].T, strict=True):
            columns[name] = from_numpy(
                values, is_predicted & (values == values) & (values != nodata)
            )
        if self._is_class and (names := self._outputs.classes):
            cells = [names.get(number) for number in columns[_CLASS].to_pylist()]
            columns[_CLASS_NAME] = pa.array(cells, pa.string())
        cloud, dates = records["cloud"], records["acquired"]
        columns[_VALID_FRACTION] = from_numpy(records["fraction"])
        columns[_CLOUD_FRACTION] = from_numpy(cloud, has_imagery & ~np.isnan(cloud))
        if self._has_one_date:
            seconds = from_numpy(dates.view("i8"), has_imagery & ~np.isnat(dates))
            columns[_ACQUIRED] = seconds.view(pa.timestamp("s", "UTC"))
        return columns


def saved_key(out: Path) -> str | None:
    """Return the key of the prediction that wrote a table."""
    if out.suffix.lower() == ".parquet":
        return sample_tables.saved_key(out)
    with suppress(OSError, ValueError, LookupError, TypeError):
        note = json.loads(_note_of(out).read_bytes())
        return str(note["key"]) if note["sha256"] == file_checksum(out) else None
    return None


def _note_of(out: Path) -> Path:
    """Return the hidden file that says which job wrote a CSV file or a GeoPackage."""
    return out.with_name(f".{out.name}.json")


def _output_names(outputs: Outputs) -> list[str]:
    count = outputs.shape[-1]
    if count == 1:
        return ["prediction"]
    names = [outputs.classes.get(n) or f"{n:0{len(str(count - 1))}}" for n in range(count)]
    if len({name.casefold() for name in names}) < count:
        names = [f"{number}_{name}" for number, name in enumerate(names)]
    return [f"prediction_{name}" for name in names]


def _span(part: Path) -> tuple[int, int]:
    seq = np.load(part, "r")["seq"]
    return (int(seq[0]), int(seq[-1])) if len(seq) else (0, -1)


def _records(
    record: np.dtype[np.void],
    seq: Ints,
    pixels: Ints,
    scores: Outputs | None,
    values: Array,
    imagery: Imagery,
) -> TablePart:
    """Keep each chip's vector, or the outputs at its sample's own pixel, unless under cloud."""
    records, chips, clear = np.zeros(len(seq), record), np.arange(len(seq)), imagery.clear
    records["seq"], records["fraction"] = seq, imagery.valid_fraction
    records["cloud"] = imagery.cloud
    records["acquired"] = imagery.acquired.reshape(len(seq), -1)[:, 0]
    records["is_predicted"] = ~imagery.has_cloud
    if values.ndim > 2:
        cell = clear.shape[1] // values.shape[1]
        rows, cols = pixels // cell
        values = values[chips, rows, cols]
        records["is_predicted"] = covered(clear, cell)[chips, rows, cols]
    records["values"] = scores.highest(values) if scores else values
    return TablePart(records[imagery.valid_fraction > 0])
