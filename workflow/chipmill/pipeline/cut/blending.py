"""Making a region's composite from scenes whose raw chips are held in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from chipmill.errors import ReadError
from chipmill.model import codes
from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.bands import SCL_DEFECTIVE, SCL_NO_DATA
from chipmill.model.frames import Frames
from chipmill.model.layer import REDUCTIONS
from chipmill.model.scene import Scene
from chipmill.model.steps import SAME_PASS, timestamps
from chipmill.pipeline.cut import compositing, scaling
from chipmill.pipeline.cut.block_plans import clear_table
from chipmill.pipeline.cut.checksums import check_unchanged
from chipmill.pipeline.cut.compositing import CLEAR, DEFECTIVE, HIDDEN, NO_DATA
from chipmill.pipeline.cut.scenes import Machine, SceneReader
from chipmill.pipeline.parts import AnyWriter, MemorySink
from chipmill.pipeline.region import Blend, Region, placed_on
from chipmill.runtime import worker
from chipmill.runtime.threads import in_threads, side_by_side

# A batch has about this many values. It is smaller where its pixels go on to further steps, so that
# they are still in the processor's cache.
_STACK_VALUES, _SMALL_STACK_VALUES = 2**21, 2**18
_REMOTE_SCENES_AT_ONCE = 16


class Blender:
    """Reads a region's scenes and composites them. `compositing` defines lines and states."""

    def __init__(self, region: Region, machine: Machine) -> None:
        self._region, self._layer, self._machine = region, region.layer, machine
        self._blend = cast("Blend", region.blend)
        self._picks, self._starts = self._blend.picks, self._blend.picks.starts
        times = np.zeros(max(region.scenes) + 1)
        times[list(region.scenes)] = timestamps(s.acquired for s in region.scenes.values())
        self._times = times[self._picks.scene]
        # Until its classes and bands are read, a line is taken to be clear.
        self._states = np.full((len(self._picks), region.size**2), CLEAR, np.uint8)
        self._is_read = np.zeros(len(self._picks), bool)
        # For each read of a scene: (band, line, pixel) values, the bands' offsets and factors, and
        # the lines.
        self._reads: list[tuple[Array, Floats, Ints]] = []
        # For each read whose bands have different gaps: its lines, and their states in each band.
        self._band_states: list[tuple[Ints, Array]] = []
        self.errors: dict[int, str] = {}

    def read(self) -> None:
        """Read the chips that the composite needs. A scene that fails is added to `errors`."""
        self._each_scene(self._picks.wanted, self._read_classes)
        if not self._blend.is_ranked:
            self._rank()
        wanted = self._picks.wanted
        if self._layer.composite != "fill":
            self._each_scene(wanted, self._read_bands)
            return
        self._each_scene(self._fillers(wanted) & wanted, self._read_bands)
        # The bands may have gaps that the classes did not show, which other scenes then fill.
        fallbacks = self._fillers(self._is_read) & ~self._is_read
        self._each_scene(fallbacks & ~wanted, self._read_classes)
        self._each_scene(fallbacks, self._read_bands)

    def _rank(self) -> None:
        """Order each chip's lines as `plan.ranking` does, and want those with clear pixels."""
        picks, scenes = self._picks, self._region.scenes
        if len(picks) == len(self._region.seq) and self._layer.composite == "fill":
            return
        data, cloud, clear = counts = np.zeros((3, len(picks)), np.int32)
        compositing.count_states(self._states, counts)
        unmasked = [n for n, x in scenes.items() if self._layer.cloud_classes and not x.scl]
        ranked_cloud = np.where(np.isin(picks.scene, unmasked), (data + 1) // 2, cloud)
        ages = np.nan_to_num(-self._times, nan=np.inf)
        order = np.lexsort((picks.scene, ages, ranked_cloud, -data, picks.seq))
        self._picks = replace(picks, wanted=clear > 0)[order]
        self._times, self._states = self._times[order], self._states[order]
        compositing.keep_better_twins(self._starts, self._times, self._picks.wanted)

    def _fillers(self, known: Bools) -> Bools:
        """Mark the lines that fill a gap left by better `known` lines, and their better twins."""
        adds = np.zeros(len(known), bool)
        compositing.find_fillers(self._starts, self._times, self._states, known, adds)
        compositing.keep_better_twins(self._starts, self._times, adds)
        return adds

    def _each_scene(self, among: Bools, read: Callable[[int, Ints], None]) -> None:
        def attempt(number: int, lines: Ints) -> None:
            try:
                read(number, lines)
                self._machine.monitor.progress(self._is_read.mean())
            except ReadError as error:
                self.errors[number] = str(error)

        scenes = self._picks.by_scene(among & ~np.isin(self._picks.scene, list(self.errors)))
        calls = [partial(attempt, number, lines) for number, lines in scenes]
        # Each thread takes whole scenes, and the scenes that are left over share all the threads.
        parallel = len(calls) - len(calls) % worker.threads()
        if self._machine.backend == "cuda":
            parallel = 0  # only the task's own thread may talk to the GPU
        elif calls and any(raster.file.remote for raster in self._region.rasters):
            side_by_side(calls, _REMOTE_SCENES_AT_ONCE)
            return
        list(in_threads(lambda call: call(), calls[:parallel]))
        for call in calls[parallel:]:
            call()

    def _reader(self, number: int, lines: Ints) -> SceneReader:
        region, scene = self._region, self._region.scenes[number]
        frames = cast("Frames", region.frames)[self._picks.seq[lines]]
        placed = placed_on(scene, frames, region.size, self._layer.methods[1])
        return SceneReader(
            scene=scene, layer=self._layer, size=region.size, frames=placed, machine=self._machine
        )

    def _read_classes(self, number: int, lines: Ints) -> None:
        if self._region.scenes[number].scl is None:
            return
        reader, size = self._reader(number, lines), self._region.size
        sink = MemorySink((len(lines), size, size), "uint8")
        with reader.scl() as scl:
            if scl:
                reader.read_classes(scl, sink)
        table = np.where(clear_table(self._layer.cloud_classes), CLEAR, HIDDEN).astype(np.uint8)
        if SCL_DEFECTIVE not in self._layer.cloud_classes:
            table[SCL_DEFECTIVE] = DEFECTIVE
        table[SCL_NO_DATA] = NO_DATA
        compositing.set_states(table, sink.chips.reshape(len(lines), -1), lines, self._states)

    def _read_bands(self, number: int, lines: Ints) -> None:
        reader, size, bands = self._reader(number, lines), self._region.size, self._layer.bands
        sink = MemorySink(
            (len(bands), len(lines), size, size), codes.code_type(reader.scene.work_dtype)
        )
        reader.burn(sink)
        reader.read_bands(sink)
        check_unchanged(reader.scene.rasters)
        chips = sink.chips.reshape(len(bands), len(lines), -1)
        if self._layer.blends_by_band and ((shown := chips != 0) != shown[0]).any():
            self._band_states.append((lines, self._states[lines] * shown))
        compositing.drop_gaps(chips, lines, self._states)
        self._is_read[lines] = True
        values = codes.decode(chips, reader.scene.work_dtype)
        self._reads.append((values, self._to_common_scale(reader.scene), lines))

    def _to_common_scale(self, scene: Scene) -> Floats:
        """Return the offset and the factor of each band."""
        if self._layer.scale == "raw":
            return np.array([[0.0], [1.0]]).repeat(len(self._layer.bands), axis=1)
        units = [band.quantification for band in scene.bands]
        factors = np.divide(self._blend.scale.quantification, units)
        return np.array([[band.offset for band in scene.bands], factors])

    @property
    def _dtype(self) -> str:
        dtypes = {scene.work_dtype for scene in self._region.scenes.values()}
        return "float32" if all(np.can_cast(each, "float32") for each in dtypes) else "float64"

    def pixels(self) -> Iterator[tuple[slice, slice, Floats, Array]]:
        """Yield some chips and a span of their pixels, with the composite and its states there.

        The (band, chip, pixel) values are in physical units, and NaN where no line is clear.
        """
        hidden = np.zeros((len(self._region.seq), self._states.shape[1]), np.int8)
        compositing.mark_hidden(self._starts, self._states, hidden)
        self._states[~self._is_read] = NO_DATA
        compositing.hide_twins(self._starts, self._times, self._states)
        for chips, span in self._batches(_SMALL_STACK_VALUES):
            values, counts = self._combine(chips, span, self._dtype)
            if self._layer.scale != "raw":
                flat = values.reshape(len(values), -1)
                scaled = scaling.converted(self._layer, self._blend.scale, flat)
                values = scaled.reshape(values.shape)
            states = hidden[chips, span]
            compositing.mark_clear(counts.max(axis=0), states, values)
            yield chips, span, values, states

    def composite(self, part: AnyWriter) -> dict[str, Array]:
        """Write the `pixels` and `observations`, and return the part's other arrays."""
        layer, blend = self._layer, self._blend
        size, count = self._region.size, len(self._region.seq)
        self._states[~self._is_read] = NO_DATA
        is_fill = layer.composite == "fill" and not self._band_states
        used = self._fillers(self._is_read) if is_fill else self._is_read
        compositing.hide_twins(self._starts, self._times, self._states)
        dtype = self._dtype
        shape = count, size, size, len(layer.bands)
        pixels = part.add_sink("pixels", layer.dtype if blend.is_final else dtype, shape)
        observations = part.add_sink("observations", "uint8", shape[:-1])

        def make(batch: tuple[slice, slice]) -> tuple[slice, Ints, Array]:
            chips, span = batch
            values, counts = self._combine(chips, span, dtype)
            if blend.is_final:
                values = scaling.finished(layer, blend.scale, values, counts > 0)
            target = pixels.chips.reshape(count, size**2, -1)
            for band, of_band in enumerate(values):
                target[chips, span, band] = of_band
            least, counts = counts.min(axis=0), counts.max(axis=0)
            most = 1 if layer.composite == "fill" else 255
            observations.chips.reshape(count, -1)[chips, span] = counts.clip(max=most)
            pixels.release()
            observations.release()
            return chips, np.count_nonzero(least, axis=1), counts.any(axis=1)

        valid, has_data = np.zeros(count, np.int32), np.zeros(count, bool)
        for chips, filled, shown in in_threads(make, list(self._batches(_STACK_VALUES))):
            valid[chips] += filled
            has_data[chips] |= shown
        return {"valid": np.where(has_data, valid, -1), "used": used & self._is_read}

    def _batches(self, values: int) -> Iterator[tuple[slice, slice]]:
        """Yield some chips and a span of their pixels, whose lines fit in the processor's cache."""
        starts, pixels, bands = self._starts, self._region.size**2, len(self._layer.bands)
        most_lines, first = max(1, values // (bands * pixels)), 0
        while first < len(starts) - 1:
            stop = max(
                first + 1, int(np.searchsorted(starts, starts[first] + most_lines, "right")) - 1
            )
            step = max(1, values // (bands * int(starts[stop] - starts[first])))
            for left in range(0, pixels, step):
                yield slice(first, stop), slice(left, min(left + step, pixels))
            first = stop

    def _combine(self, chips: slice, span: slice, dtype: str) -> tuple[Array, Ints]:
        """Return (band, chip, pixel) composites, and (band or 1, chip, pixel) clear counts."""
        starts = self._starts[chips.start : chips.stop + 1]
        lines, starts = slice(starts[0], starts[-1]), starts - starts[0]
        states = np.ascontiguousarray(self._states[lines, span])
        if not self._band_states:
            out, counts = self._reduce(chips, states, self._stack(lines, span, states, dtype))
            return out, counts[None]
        by_band = np.repeat(states[None], len(self._layer.bands), axis=0)
        for read_lines, read_states in self._band_states:
            inside = slice(*np.searchsorted(read_lines, (lines.start, lines.stop)))
            by_band[:, read_lines[inside] - lines.start] = read_states[:, inside, span]
        stack, results = self._stack(lines, span, np.full_like(states, CLEAR), dtype), []
        for band, states in enumerate(by_band):
            compositing.hide_twins(starts, self._times[lines], states)
            values = np.where(states == CLEAR, stack[:, band], np.inf)
            results.append(self._reduce(chips, states, values[:, None]))
        counts = np.stack([counts for _, counts in results])
        return np.where(counts, np.concatenate([out for out, _ in results]), np.nan), counts

    @cached_property
    def _passes(self) -> Ints:
        """The number of distinct satellite passes among each chip's lines."""
        chips = np.repeat(np.arange(len(self._starts) - 1), np.diff(self._starts))
        is_new = ~(np.diff(self._times[np.lexsort((self._times, chips))], prepend=0) <= SAME_PASS)
        is_new |= np.diff(chips, prepend=-1) > 0
        return np.bincount(chips[is_new], minlength=len(self._starts) - 1)

    def _reduce(self, chips: slice, states: Array, stack: Array) -> tuple[Array, Ints]:
        starts = self._starts[chips.start : chips.stop + 1] - self._starts[chips.start]
        counts = np.zeros((len(starts) - 1, states.shape[1]), np.int32)
        compositing.count_clear(starts, states, counts)
        if self._layer.composite == "sum":
            # A sum that lacks an observation would be too small, so it becomes nodata.
            counts[counts < self._passes[chips, None]] = 0
        out = np.zeros((stack.shape[1], *counts.shape), stack.dtype)
        if self._layer.composite == "median":
            network = compositing.sorting_network(int(np.diff(starts).max()))
            compositing.median(starts, counts, network, stack, out)
        elif self._layer.composite == "medoid":
            compositing.medoid(starts, states, stack, out)
        elif self._layer.composite in REDUCTIONS:
            method = REDUCTIONS.index(self._layer.composite)
            compositing.reduce(starts, states, counts, method, stack, out)
        else:
            compositing.fill(starts, states, stack, out)
        return out, counts

    def _stack(self, lines: slice, span: slice, states: Array, dtype: str) -> Array:
        """Return (line, band, pixel) values on the common scale, with infinity where unclear."""
        stack = np.empty((len(states), len(self._layer.bands), states.shape[1]), dtype)
        stack[~self._is_read[lines]] = np.inf
        corner = np.array([lines.start, span.start])
        for read in self._reads:
            compositing.add_to_stack(*read, corner, states, stack)
        return stack
