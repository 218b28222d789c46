"""Apply a model to the rows of a store, and save its outputs there as a field."""

from __future__ import annotations

import io
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from math import inf, prod
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.errors import InputError
from chipmill.inference.devices import parts_of_one_device
from chipmill.inference.models import Outputs, Predictor
from chipmill.inference.models.chips import StoredChips
from chipmill.inference.models.runners import Device
from chipmill.inference.signature import Signature
from chipmill.maps.blending import covered
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.fingerprint import fingerprint
from chipmill.progress import counted
from chipmill.runtime import worker
from chipmill.runtime.session import Runtime
from chipmill.runtime.sharing import Shared
from chipmill.runtime.worker import Task
from chipmill.store.adding import Origin, add_field, check_name
from chipmill.store.publishing import publishing
from chipmill.store.reading import Store
from chipmill.store.status import share_without_gaps, with_imagery, with_pixels
from chipmill.store.updates import require_writable
from chipmill.store.verify import file_faults, require_files
from chipmill.store.writing import check_space, discard
from chipmill.training.selection import split_rows

# A task's chips and outputs take about this many bytes at most, and a store makes at least so many
# tasks if it has the rows. Neither depends on the workers, so any run can resume any other.
_TASK_BYTES, _FEWEST_TASKS, _FEWEST_ROWS = 2**26, 32, 16
_MOST_NAMED = 2**16


@dataclass(frozen=True, slots=True, kw_only=True)
class FieldOptions:
    name: str
    classes: bool = False
    overwrite: bool = False
    part: tuple[int, int] | None = None


class FieldRun:
    """One attempt at a field. The constructor tries the model, and changes nothing."""

    def __init__(self, store: Store, predictor: Predictor, options: FieldOptions) -> None:
        require_writable(store)
        check_name(store, options.name, overwrite=True)
        self._store, self._predictor, self._options = store, predictor, options
        self._chips = StoredChips.of(store, split_rows(store, "all"))
        outputs = predictor.trial(self._chips)
        if options.name in predictor.fields:
            raise InputError(f"The model reads the field {options.name}. Choose another --field.")
        start = time.process_time()
        values = predictor.predict(first := self._chips.take(slice(2)))
        self._seconds = (time.process_time() - start) / len(values)
        self._signature = Signature.of(predictor, first, values)
        self._outputs = _as_stored(outputs, classes=options.classes)
        self._model_key = fingerprint(predictor.key, options.classes)
        self._work = store.path.with_name(f"{store.path.name}.{options.name}.partial")

    def finish(self, runtime: Runtime) -> str:
        """Write the field, and return a line that says so."""
        store, options, done = self._store, self._options, self._rows_done()
        chips = self._chips.take(self._chips.seq >= done)
        if not len(chips):
            discard(self._work)
            return f"All is done: {store.path} has the field {options.name} from this model."
        parts = self._parts(chips, runtime.backend)
        index, count = options.part or (0, 1)
        share = list(parts.items())[index::count]
        self._predict({p: rows for p, rows in share if not self._is_whole(p)}, chips, runtime)
        if options.part:
            return (
                f"Part {index}/{count} is done. Run the command without --part to save the field."
            )
        values = _Parts(list(parts), [rows.start for rows in parts.values()], len(chips))
        origin = self._origin(replaces=not done)
        add_field(
            store, options.name, values, chips.seq, options.overwrite or self._is_ours, origin
        )
        discard(self._work)
        return f"Wrote the field {options.name} for {counted(len(chips), 'row')} of {store.path}."

    @property
    def _saved(self) -> dict[str, Any]:
        return self._store.attributes.get("added", {}).get(self._options.name, {}).get("model", {})

    @property
    def _is_ours(self) -> bool:
        saved = self._saved
        return saved.get("key") == self._model_key and self._signature.matches(
            saved.get("trial", "")
        )

    def _inputs_key(self, rows: int) -> str:
        """Fingerprint what can change under the first rows without making their field stale."""
        store, names = self._store, self._predictor.fields
        added = [store.manifest.added.get(name) for name in names]
        return fingerprint(
            [asdict(store.fields[n]) for n in names], added, with_pixels(store)[:rows]
        )

    def _rows_done(self) -> int:
        """Return how many of the first rows already have this model's outputs for their pixels."""
        store, name, saved = self._store, self._options.name, self._saved
        if name not in store.manifest.added or self._options.overwrite:
            return 0
        if not self._is_ours:
            raise InputError(
                f"{store.path} has a field {name} that this model, with these settings, did not "
                "make. Choose another --field, or pass --overwrite to replace it."
            )
        is_sound = name not in store.manifest.stale and not file_faults(
            store, store.manifest.added[name]
        )
        return (
            saved["rows"] if is_sound and saved["inputs"] == self._inputs_key(saved["rows"]) else 0
        )

    def _parts(self, chips: StoredChips, device: Device) -> dict[Path, slice]:
        """Divide the chips into tasks. A part's name covers the model and the pixels."""
        store, names = self._store, self._predictor.fields
        output_bytes = prod(self._predictor.outputs.shape) * 4
        row_bytes = output_bytes + sum(store[name].nbytes for name in names) // len(store)
        step = max(_FEWEST_ROWS, -(-len(chips) // _FEWEST_TASKS))
        step = max(1, min(step, _TASK_BYTES // row_bytes))
        model = self._signature.name_in(self._work, self._model_key)
        key = fingerprint(model, store.manifest.checksums, self._inputs_key(len(store)))
        spans = [slice(start, start + step) for start in range(0, len(chips), step)]
        parts = [self._work / f"{fingerprint(key, chips.seq[rows])}.npy" for rows in spans]
        return dict(zip(parts_of_one_device(parts, device), spans, strict=True))

    def _is_whole(self, part: Path) -> bool:
        try:
            return np.load(part, mmap_mode="r").shape[1:] == self._outputs.shape
        except (OSError, ValueError, EOFError):
            return False

    def _predict(self, parts: dict[Path, slice], chips: StoredChips, runtime: Runtime) -> None:
        if not (count := sum(len(chips.seq[rows]) for rows in parts.values())):
            return
        store, predictor, outputs = self._store, self._predictor, self._outputs
        files = {file for file in store.checksums if file.partition("/")[0] in predictor.fields}
        require_files(store, files, "no field is added")
        check_space(
            store.path,
            (count + len(store)) * prod(outputs.shape) * np.dtype(outputs.dtype).itemsize,
        )
        on_gpus = runtime.backend == "cuda"
        predictor.feeding = replace(predictor.feeding, device=runtime.backend)
        runtime.start(
            tasks=len(parts), paths=[store.path], seconds=inf if on_gpus else count * self._seconds
        )
        shared = runtime.share((predictor, outputs))

        def task(part: Path, own: StoredChips) -> Task[tuple[Path, Array]]:
            return Task(
                "predict", f"rows from {own.seq[0]}", _predict_rows, (part, own, shared), len(own)
            )

        tasks = (task(part, chips.take(rows)) for part, rows in parts.items())
        for part, values in runtime.run(f"Predicting {counted(count, 'row')}", tasks, total=count):
            # On a real file, np.save does not notice that the disk is full.
            np.save(data := io.BytesIO(), values)
            with publishing(part) as draft:
                draft.write_bytes(data.getbuffer())

    def _origin(self, *, replaces: bool) -> Origin:
        rows, outputs = len(self._store), self._outputs
        model = {"name": self._predictor.model.name, "key": self._model_key, "rows": rows}
        model["trial"] = str(self._signature)
        notes: dict[str, Any] = {"model": model | {"inputs": self._inputs_key(rows)}}
        values = [*outputs.classes, *outputs.colours]
        if (
            np.dtype(outputs.dtype).kind != "f"
            and values
            and 0 <= min(values) <= max(values) < _MOST_NAMED
        ):
            notes["classes"] = [outputs.classes.get(n, "") for n in range(max(values) + 1)]
            notes["colours"] = {str(value): colour for value, colour in outputs.colours.items()}
        return Origin(notes=notes, nodata=outputs.nodata, replaces=replaces)


def _as_stored(outputs: Outputs, *, classes: bool) -> Outputs:
    if not classes or np.dtype(outputs.dtype).kind != "f":
        return outputs
    if outputs.shape[-1] == 1:
        raise InputError(
            "--classes takes the highest of several scores, but the model returns only one. "
            "Leave it out, or have the model return a score for each class."
        )
    return outputs.most_likely()


def _predict_rows(
    part: Path, chips: StoredChips, shared: Shared[tuple[Predictor, Outputs]]
) -> tuple[Path, Array]:
    predictor, outputs = shared.get()
    with worker.Monitor().stage("model"):
        values = predictor.predict(chips)
    if values.dtype != outputs.dtype:
        values = predictor.outputs.highest(values)
    blank = np.nan if values.dtype.kind == "f" else outputs.nodata
    if values.ndim == 4 and blank is not None:
        values[~_has_imagery(chips, predictor.fields[0], values.shape[1])] = blank
    return part, values


def _has_imagery(chips: StoredChips, name: str, side: int) -> Bools:
    """Mark the cells of the outputs whose ground has all of a field's bands throughout."""
    spec, count = chips.fields[name], len(chips)
    height, width = (*spec.picture, 0, 0)[:2]
    if not (spec.is_picture and height) or height != width or height % side:
        return np.ones((count, side, side), bool)
    pixels, shares = chips.store[name][chips.seq], share_without_gaps(chips.store)[chips.seq]
    return covered(with_imagery(spec, pixels, shares), height // side)


class _Parts:
    """The parts end to end, as an array that `add_field` can slice."""

    def __init__(self, paths: Sequence[Path], starts: Sequence[int], count: int) -> None:
        self._starts = np.array(starts)
        self._part = lru_cache(2)(lambda number: np.load(paths[number], mmap_mode="r"))
        self.shape = (count, *self._part(0).shape[1:])

    def __getitem__(self, rows: slice | Ints) -> Array:
        """The rows are in ascending order."""
        places = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        numbers = np.searchsorted(self._starts, places, "right") - 1
        return np.concatenate(
            [self._part(n)[places[numbers == n] - self._starts[n]] for n in np.unique(numbers)]
        )
