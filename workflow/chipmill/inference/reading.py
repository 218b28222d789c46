"""Fill a region's chips on a worker, with the values that a store would hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from chipmill.chips.shards import blank_fields
from chipmill.compiling import kernel
from chipmill.inference.gaps import Gaps, Imagery
from chipmill.inference.models import Chips
from chipmill.inference.region import Cut, PredictionRegion
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.bands import SCL_CLOUD
from chipmill.model.indices import bands_to_read
from chipmill.model.layer import OBSERVATIONS, TENSORS, Layer
from chipmill.model.picks import Picks
from chipmill.model.recipe import Recipe
from chipmill.model.scene import Decoder
from chipmill.pipeline.cut.block_plans import class_table
from chipmill.pipeline.cut.scenes import Machine
from chipmill.pipeline.cut.task import hold_region
from chipmill.pipeline.part_index import PartIndex, PartRef
from chipmill.pipeline.parts import HeldPart, slots_of
from chipmill.runtime.threads import in_threads, side_by_side
from chipmill.runtime.worker import Monitor

# Small cuts, such as the steps of a few chips, are read at once up to this size and number.
_BYTES_AT_ONCE, _CUTS_AT_ONCE = 2**26, 16
# A stored 0 may be a dark pixel or a missing one, so `tensors` has a plane of flags beside it.
_FLAGS = "pixel flags"
# `cloud_fraction` counts the default cloud classes, but --cloud-classes decides what is hidden.
_HAS_IMAGERY, _HAS_MASK, _IS_CLOUD, _IS_HIDDEN = 1, 2, 4, 8


def _blank_arrays(layer: Layer, shape: tuple[int, ...]) -> dict[str, Array]:
    flags = {_FLAGS: np.zeros(shape, np.uint8)} if layer.name == TENSORS else {}
    return blank_fields(layer, shape) | flags


class _Buffer:
    """One layer's fields, for the chips that have been begun and are not yet handed on."""

    def __init__(self, layer: Layer, recipe: Recipe, chips: int, most: int) -> None:
        shape = recipe.steps_of(layer), recipe.size, recipe.size
        self.arrays = _blank_arrays(layer, (most, *shape))  # (place, step, y, x[, channel])
        self._blanks = {name: x.flat[0] for name, x in _blank_arrays(layer, (1,)).items()}
        self.places, self._free = np.full(chips, -1), list(range(most))[::-1]

    def begin(self, chips: Ints) -> None:
        self.places[chips] = [self._free.pop() for _ in chips]

    def release(self, chips: Ints) -> None:
        places = self.places[chips]
        for name, values in self.arrays.items():
            values[places] = self._blanks[name]
        self._free += places.tolist()


class ChipReader:
    """Reads a region's cuts in turn, and hands on complete chips in groups of a fixed size."""

    def __init__(
        self, region: PredictionRegion, fields: Sequence[str], group: int, decoder: Decoder
    ) -> None:
        self._region, self._fields, self._group, self._decoder = region, fields, group, decoder
        count, recipe = len(region.seq), region.chips.recipe
        assert recipe is not None
        # Each chip is complete after its last turn. In each layer, it is begun in its first.
        self._turns, self._last = list(_turns(region.cuts)), np.full(count, -1)
        numbered = [(number, cut) for number, cuts in enumerate(self._turns) for cut in cuts]
        for number, cut in numbered:
            self._last[cut.chips] = number
        self._first = {layer.name: self._last.copy() for layer in region.layers}
        for number, cut in reversed(numbered):
            self._first[cut.layer.name][cut.chips] = number
        self._buffers = {
            layer.name: _Buffer(layer, recipe, count, min(count, self._most_open(layer) + group))
            for layer in region.layers
        }
        assert region.chips.acquired is not None
        self.imagery = Imagery(
            clear=np.zeros((count, recipe.size, recipe.size), bool),
            has_cloud=np.zeros(count, bool),
            valid_fraction=np.zeros(count),
            cloud=region.cloud.copy(),
            acquired=region.chips.acquired,
        )
        self.gaps = Gaps()
        self.errors: dict[str, dict[int, str]] = defaultdict(dict)  # by layer and scene

    def _most_open(self, layer: Layer) -> int:
        turns = np.arange(len(self._turns))
        begun = np.searchsorted(np.sort(self._first[layer.name]), turns, "right")
        return int((begun - np.searchsorted(np.sort(self._last), turns)).max(initial=0))

    def groups(self) -> Iterator[tuple[Ints, Chips]]:
        """Read everything, and yield the chips that have imagery, with their positions."""
        # The CPUs read, since a worker's GPU belongs to the model.
        machine = Machine(decoder=self._decoder, backend="cpu", monitor=Monitor())
        waiting = np.zeros(0, np.int64)
        for number, cuts in enumerate(self._turns):
            for name, buffer in self._buffers.items():
                buffer.begin(np.flatnonzero(self._first[name] == number))
            calls = [partial(self._read, cut, machine) for cut in cuts]
            if any(raster.file.remote for cut in cuts for raster in cut.region.rasters):
                side_by_side(calls, _CUTS_AT_ONCE)
            else:
                list(in_threads(lambda call: call(), calls))
            waiting = np.append(waiting, self._with_imagery(np.flatnonzero(self._last == number)))
            least = self._group if number + 1 < len(self._turns) else 1
            while len(waiting) >= least:
                chips, waiting = waiting[: self._group], waiting[self._group :]
                yield chips, self._taken(chips)

    def _read(self, cut: Cut, machine: Machine) -> None:
        part = HeldPart()
        if errors := hold_region(cut.region, part, machine):
            self.errors[cut.layer.name] |= errors
            return
        buffer = self._buffers[cut.layer.name]
        arrays = buffer.arrays
        places = buffer.places[cut.chips] * arrays[cut.layer.name].shape[1] + cut.steps
        by_slot = {name: values.reshape(-1, *values.shape[2:]) for name, values in arrays.items()}
        with machine.monitor.stage("scale"):
            if cut.corners is None:
                _scale(cut, part, cut.seq, places, by_slot, self._fields)
                return
            seq, size = cut.region.seq, cut.region.size
            cells = _blank_arrays(cut.layer, (len(seq), size, size))
            _scale(cut, part, seq, np.arange(len(seq)), cells, self._fields)
            copies = np.column_stack([np.searchsorted(seq, cut.seq), places, cut.corners])
            for name, values in cells.items():
                _paste(_as_bytes(values), copies, _as_bytes(by_slot[name]))

    def _with_imagery(self, chips: Ints) -> Ints:
        """Note where complete chips have imagery, and drop the chips that have none."""
        has_imagery = np.array([self._examine(chip) for chip in chips], bool)
        for buffer in self._buffers.values():
            buffer.release(chips[~has_imagery])
        return chips[has_imagery]

    def _examine(self, chip: int) -> bool:
        """Note a complete chip's imagery and its gaps. Tell whether it has any imagery."""
        lead, gaps, imagery = self._region.layers[0], self.gaps, self.imagery
        by_step = self._has_data(lead, chip)
        imagery.clear[chip] = valid = by_step.any(axis=0)
        if not (pixels := int(np.count_nonzero(valid))):
            return False
        imagery.valid_fraction[chip] = pixels / valid.size
        gaps.chips += 1
        gaps.pixels += pixels
        for layer in (each for each in self._region.layers if each.name != TENSORS):
            gaps.lacking[layer.name] += bool((valid & ~self._has_data(layer, chip)).any())
        if lead.name != TENSORS:
            return True
        if len(by_step) > 1 and TENSORS in self._fields:
            gaps.steps += pixels * len(by_step)
            gaps.empty_steps += pixels * len(by_step) - int(np.count_nonzero(by_step))
        if not lead.blends and ((flags := self._of_chip(lead, _FLAGS, chip)) & _HAS_MASK).any():
            imagery.clear[chip] = (by_step & (flags & _IS_HIDDEN == 0)).any(axis=0)
            cloudy_pixels = pixels - int(np.count_nonzero(imagery.clear[chip]))
            imagery.has_cloud[chip] = cloudy_pixels > 0
            gaps.cloudy_pixels += cloudy_pixels
            if not lead.timed:
                imagery.cloud[chip] = np.count_nonzero(flags & _IS_CLOUD) / valid.size
        return True

    def _of_chip(self, layer: Layer, name: str, chip: int) -> Array:
        buffer = self._buffers[layer.name]
        return np.asarray(buffer.arrays[name][buffer.places[chip]])

    def _has_data(self, layer: Layer, chip: int) -> Bools:
        """Return a (step, y, x) mask of the pixels that have every band that the model takes."""
        if layer.name == TENSORS:
            return self._of_chip(layer, _FLAGS, chip) & _HAS_IMAGERY > 0
        values = self._of_chip(layer, layer.name, chip)
        values = values.reshape(*values.shape[:3], -1)
        return np.asarray(~self._region.chips.fields[layer.name].is_missing(values).any(axis=-1))

    def _taken(self, chips: Ints) -> Chips:
        """Move some complete chips out of the buffers."""
        known, arrays = self._region.chips, {}
        for buffer in self._buffers.values():
            for name in buffer.arrays.keys() & self._fields:
                values = buffer.arrays[name][buffer.places[chips]]
                arrays[name] = values.reshape(len(chips), *known.fields[name].fixed_shape)
            buffer.release(chips)
        facts = {x: getattr(known, x)[chips] for x in ("acquired", "lon", "lat", "pixel_metres")}
        return replace(known, arrays={name: arrays[name] for name in self._fields}, **facts)


def _turns(cuts: Sequence[Cut]) -> Iterator[list[Cut]]:
    turn, held = list[Cut](), 0
    for cut in cuts:
        if turn and (held + cut.region.raw_bytes > _BYTES_AT_ONCE or len(turn) == _CUTS_AT_ONCE):
            yield turn
            turn, held = [], 0
        turn.append(cut)
        held += cut.region.raw_bytes
    if turn:
        yield turn


def _scale(
    cut: Cut,
    part: HeldPart,
    seq: Ints,
    places: Ints,
    out: Mapping[str, Array],
    fields: Sequence[str],
) -> None:
    """Write the stored values of some of a part's squares to their places."""
    zeros = np.zeros(len(seq), np.int32)
    picks = Picks(seq=seq, step=zeros, scene=zeros, wanted=zeros == 0)
    index = PartIndex.find(cut.layer, picks, [PartRef(part, cut.record)])
    index.read(places, out[cut.layer.name], out.get(OBSERVATIONS))
    index.compute_indices(places, out)
    if _FLAGS in out:
        out[_FLAGS][places] = _flags(cut, part, fields)[slots_of(part, seq)]


def _flags(cut: Cut, part: HeldPart, fields: Sequence[str]) -> Array:
    """Return the flags of a part's squares, from their raw codes, in which 0 is nodata."""
    if "pixels" in part:  # A composite takes only the pixels that have every band.
        return np.asarray(part["observations"].shard(0)[:] > 0).view(np.uint8)
    layer, codes = cut.layer, part["chips"].shard(0)
    indices = [index for index in layer.index_fields if index.name in fields]
    taken = bands_to_read(layer.stored_bands if TENSORS in fields else (), indices)
    if taken and not cut.region.scene.zero_may_be_dark:
        has_imagery = np.logical_and.reduce([codes[layer.bands.index(x)] != 0 for x in taken])
    else:
        has_imagery = codes[:].any(axis=0)
    flags: Array = has_imagery.view(np.uint8)
    if "scl" in part:
        table = np.full(256, _HAS_MASK, np.uint8)
        table[class_table(SCL_CLOUD)] |= _IS_CLOUD
        table[class_table(layer.cloud_classes)] |= _IS_HIDDEN
        flags |= table[part["scl"].shard(0)[:]]
    return flags


def _as_bytes(squares: Array) -> Array:
    return squares.reshape(*squares.shape[:2], -1).view(np.uint8)


@kernel
def _paste(cells: Array, copies: Ints, chips: Array) -> None:
    """Copy (cell, y, byte) cells into chips. A copy is a cell, a chip, a top and a left."""
    side, size = cells.shape[1], chips.shape[1]
    pixel = cells.shape[2] // side
    for k in range(len(copies)):
        cell, chip, top, left = cells[copies[k, 0]], chips[copies[k, 1]], copies[k, 2], copies[k, 3]
        first, stop = max(left, 0), min(left + side, size)
        for row in range(max(top, 0), min(top + side, size)):
            source, target = cell[row - top][(first - left) * pixel :], chip[row][first * pixel :]
            for at in range((stop - first) * pixel):
                target[at] = source[at]
