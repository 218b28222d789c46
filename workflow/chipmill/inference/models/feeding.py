"""Turn chips into what a model takes, by the loader's own transforms."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import nan
from typing import Any, get_args

import numpy as np

from chipmill.errors import InputError
from chipmill.inference.models.bundles import Bundle
from chipmill.inference.models.chips import Chips, StoredChips
from chipmill.inference.models.runners import Device, Inputs
from chipmill.inference.models.sizes import for_other_chips, scaled, side_of
from chipmill.model.arrays import Array, Ints
from chipmill.model.layer import TENSORS
from chipmill.training.batch import Batch, Transform
from chipmill.training.buffers import Buffers
from chipmill.training.draws import whole_number
from chipmill.training.geometry import Crop, Resize
from chipmill.training.images import Images, Size
from chipmill.training.loader import Layout
from chipmill.training.pipeline import transformed
from chipmill.training.presets import IMAGE, ON_HOST, FittedPreset, preset_named
from chipmill.training.reference import Reference
from chipmill.training.resampling import Method
from chipmill.training.whereabouts import Whereabouts

_NO_STATISTICS = Reference(source="these chips", entries={}, bands={}, scalings={})


@dataclass(frozen=True, slots=True, kw_only=True)
class Feeding:
    """How the user asks for chips to reach a model. None takes the bundle's way, or the default."""

    fields: tuple[str, ...] | None = None
    layout: str | None = None
    batch_size: int | None = None
    preset: str | None = None
    like: str | None = None  # the store or the bundle that the model was trained with
    classes: bool = False  # whether the outputs are taken as scores of classes
    device: Device = "cpu"

    def __post_init__(self) -> None:
        if self.layout not in (None, *get_args(Layout)):
            raise InputError(
                f"--layout is one of {', '.join(get_args(Layout))}, not {self.layout}."
            )
        if self.batch_size is not None:
            whole_number("--batch-size", self.batch_size, 1)
        if self.preset is not None and self.layout not in (None, preset_named(self.preset).layout):
            raise InputError(f"--preset {self.preset} has its own layout. Leave out --layout.")


@dataclass(frozen=True, kw_only=True)
class Feeder:
    """Makes a model's batches. It is safe to call from many threads."""

    fields: tuple[str, ...]  # those that are read
    inputs: tuple[str, ...]  # those that the model gets, once the steps have been applied
    layout: str
    steps: tuple[Transform, ...] = ()
    lowres: Size | None = None
    statistics: Reference = _NO_STATISTICS
    keys: tuple[str, ...] = ()  # the names under which the model gets them, if they are others
    preset: FittedPreset | None = None

    @classmethod
    def of_bundle(cls, bundle: Bundle, chips: Chips) -> Feeder:
        steps, lowres = tuple(step.transform() for step in bundle.steps), bundle.lowres
        side = side_of(chips.fields[spec.name] for spec in bundle.fields)
        if side and bundle.side and side != bundle.side:
            steps = for_other_chips(steps, side / bundle.side)
            if lowres and not any(isinstance(step, Crop) for step in steps):
                lowres = scaled(lowres, side / bundle.side)
        feeder = cls(
            fields=tuple(spec.name for spec in bundle.fields),
            inputs=bundle.inputs,
            keys=bundle.keys,
            layout=bundle.layout,
            steps=steps,
            lowres=lowres,
            statistics=bundle.template.statistics,
        )
        return feeder._with_preset(bundle.preset, feeder.fields, chips) if bundle.preset else feeder

    @classmethod
    def of(cls, feeding: Feeding, chips: Chips, *, per_pixel: bool) -> Feeder:
        images = tuple(name for name, spec in chips.fields.items() if spec.role == "image")
        # An import's only image may have any name.
        is_import = chips.recipe is None and len(images) == 1
        fields = feeding.fields or (images if is_import else (TENSORS,))
        if absent := [name for name in fields if name not in chips.fields]:
            raise InputError(
                f"The chips have no field {absent[0]}. Choose among {', '.join(chips.fields)} with "
                "--fields."
            )
        feeder = cls(fields=fields, inputs=fields, layout=feeding.layout or "NCHW")
        if per_pixel:
            if not all(chips.fields[name].is_picture for name in fields):
                raise InputError("An estimator is applied to pixels. Name images with --fields.")
            return replace(feeder, steps=(_MissingAsNan(fields),))
        if feeding.preset:
            return feeder._with_preset(feeding.preset, feeding.fields or images, chips)
        # A mark such as -32768 would pass for a value, and so would the 0 of an empty time step.
        marked = [name for name in fields if chips.fields[name].nodata is not None]
        # A model that was trained on a store has learnt the zeros of its imagery.
        knows_zeros = feeding.like or isinstance(chips, StoredChips)
        if TENSORS in marked and (knows_zeros or not chips.fields[TENSORS].steps):
            marked.remove(TENSORS)
        if marked and chips.recipe:
            return replace(feeder, steps=(_MissingAsNan(marked),))
        return feeder

    def _with_preset(self, name: str, fields: tuple[str, ...], chips: Chips) -> Feeder:
        preset = preset_named(name).for_level_1c() if chips.level == "L1C" else preset_named(name)
        specs = {field: chips.fields[field] for field in fields}
        fitted = preset.fit(specs, chips.recipe, self.steps)
        return replace(
            self,
            fields=fitted.fields,
            inputs=fitted.fields,
            layout=preset.layout,
            steps=(*self.steps, *fitted.steps),
            preset=fitted,
        )

    @property
    def crops(self) -> bool:
        return any(isinstance(step, Crop) for step in self.steps)

    @property
    def resizing(self) -> Method | None:
        """The method of the last `Resize`, if there is one."""
        return next((s.method for s in reversed(self.steps) if isinstance(s, Resize)), None)

    def arrays(self, chips: Chips, rows: Ints) -> tuple[dict[str, Any], dict[str, Images]]:
        """Return a batch as a loader would, and the description of each of its images."""
        pictures = [name for name in self.fields if chips.fields[name].is_picture]
        batch = Batch(
            recipe=chips.recipe,
            acquired=lambda: _whereabouts(chips, rows).acquired,
            images={name: chips.images(name, rows) for name in pictures},
            values={n: chips.values(n, rows) for n in self.fields if n not in pictures},
            keys=np.zeros(len(rows), np.uint64),
            buffers=Buffers(keep=0),
            statistics=self.statistics,
            steps=self.steps,
        )
        batch.values["seq"] = rows
        return transformed(batch, self.layout, self.lowres) | batch.values, batch.images

    def batch(self, chips: Chips, rows: Ints) -> Inputs:
        made, images = self.arrays(chips, rows)
        if self.preset:
            keywords = self.preset.inputs(made, _whereabouts(chips, rows))
            return Inputs(keywords.pop(IMAGE), keywords, ON_HOST)
        if ragged := [name for name in self.inputs if isinstance(made[name], list)]:
            raise InputError(
                f"The images of {ragged[0]} differ in size, so they make no batch. Apply a bundle "
                "whose loader had a Resize."
            )
        arrays = [np.asarray(made[name], np.float32) for name in self.inputs]
        bands = [band for name in self.inputs if name in images for band in _bands(images[name])]
        named = dict(zip(self.keys or self.inputs, arrays, strict=True))
        return Inputs(named if len(arrays) > 1 else arrays[0], bands=tuple(bands))


def _whereabouts(chips: Chips, rows: Ints) -> Whereabouts:
    def taken(values: Array | None, unknown: Any) -> Array:
        return np.full(len(rows), unknown) if values is None else values[rows]

    return Whereabouts(
        acquired=taken(chips.acquired, np.datetime64("NaT", "s")),
        lon=taken(chips.lon, nan),
        lat=taken(chips.lat, nan),
        pixel_metres=taken(chips.pixel_metres, 10.0),  # it is unknown only in a trial
    )


def _bands(field: Images) -> list[str]:
    names = [channel.name for channel in field.info.channels]
    return [f"{name} of step {n + 1}" for n in range(field.steps) for name in names] or names


class _MissingAsNan(Transform):
    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def _apply(self, batch: Batch) -> None:
        for name in batch.images.keys() & self._names:
            field = batch.images[name]
            channels = tuple(replace(channel, fill_value=nan) for channel in field.info.channels)
            info = replace(field.info, channels=channels)
            batch.images[name] = field.rescaled(0.0, np.ones((1, field.channels)), info)
