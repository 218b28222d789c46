"""A bundle is a `.pt2` file that also says how its model's chips are cut and prepared."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from chipmill.errors import InputError
from chipmill.inference.models.archives import opened
from chipmill.inference.models.chips import Chips
from chipmill.inference.models.classes import Classes
from chipmill.inference.models.sizes import LARGEST_LISTED, listed_sizes, side_of
from chipmill.model.layer import TENSORS
from chipmill.model.recipe import Recipe
from chipmill.model.schema import Field
from chipmill.progress import counted
from chipmill.training.batch import Transform
from chipmill.training.colour import Grayscale, spelling
from chipmill.training.gaps import FillGaps
from chipmill.training.geometry import Crop, Resize, Stack
from chipmill.training.images import Size
from chipmill.training.loader import Layout
from chipmill.training.normalize import PRESETS, Normalize, Scale
from chipmill.training.reference import Reference
from chipmill.training.spectral import Decibel, Index
from chipmill.training.template import Template

FILE, VERSION = "chipmill.json", 1

# A bundle can name only these, so reading one runs nothing else.
TRANSFORMS: dict[str, type[Transform]] = {
    kind.__name__: kind
    for kind in (Crop, Decibel, FillGaps, Grayscale, Index, Normalize, Resize, Scale, Stack)
}
# Pixels of the same product differ by less than this factor, even on a grid in degrees.
_PIXEL_TOLERANCE = 1.4
# Each of these gives a typical view of the ground, so one can stand in for another.
_TYPICAL = {"best", "fill", "median", "medoid", "mean"}


@dataclass(frozen=True, kw_only=True)
class SavedStep:
    """A transform, as data."""

    name: str
    settings: dict[str, Any]
    statistics: Reference | None = None  # those of another store, for `Normalize`

    @classmethod
    def of(cls, step: Any) -> SavedStep:
        settings = {each.name: getattr(step, each.name) for each in fields(step)}
        statistics = settings.pop("mean") if isinstance(settings.get("mean"), Reference) else None
        plain = json.loads(json.dumps(settings, default=lambda value: np.asarray(value).tolist()))
        return cls(name=type(step).__name__, settings=plain, statistics=statistics)

    def transform(self) -> Transform:
        mean = self.settings.get("mean")
        if self.name not in TRANSFORMS or (isinstance(mean, str) and mean not in PRESETS):
            raise ValueError(f"it has a transform {self.name} that chipmill does not know")
        extra = {"mean": self.statistics} if self.statistics else {}
        return TRANSFORMS[self.name](**self.settings, **extra)


@dataclass(frozen=True, kw_only=True)
class Bundle:
    template: Template
    fields: tuple[Field, ...]  # those that are read
    inputs: tuple[str, ...]  # those that the model gets, once the steps have been applied
    keys: tuple[str, ...] = ()  # the names under which it gets them, if they are others
    layout: Layout
    steps: tuple[SavedStep, ...] = ()
    lowres: Size | None = None
    preset: str | None = None
    level: str | None = None  # of Sentinel-2's products
    pixel_metres: tuple[float, float] | None = None  # the least and the most in training
    side: int | None = None  # of the chips that the steps' sizes are meant for
    sizes: tuple[int, ...] | None = None  # the sides of the chips that the model takes, if known
    classes: Classes = field(default_factory=Classes)
    scores: int | None = None  # how many outputs `classes` describes. None stands for integers
    path: Path = Path()  # where it was read from

    def to_json(self) -> str:
        saved = TypeAdapter(Bundle).dump_python(self, mode="json", exclude={"path"})
        return json.dumps({"version": VERSION, **saved}, indent=1)

    def check(self, chips: Chips) -> None:
        """Refuse chips whose values do not mean what the training store's did."""
        faults = [f"{f.name}: {fault}" for f in self.fields if (fault := self._fault(f, chips))]
        if self.pixel_metres and chips.pixel_metres is not None and len(chips.pixel_metres):
            (least, most), now = self.pixel_metres, chips.pixel_metres
            other = now[(now < least / _PIXEL_TOLERANCE) | (now > most * _PIXEL_TOLERANCE)]
            if len(other):
                faults.append(
                    f"the pixels are {other[0]:.3g} m here and {least:.3g} m there, so give "
                    f"--resolution {least:.3g}"
                )
        if self.level and chips.level and self.level != chips.level:
            faults.append(f"the scenes are {chips.level} here and {self.level} there")
        if faults:
            lead = f"These chips are unlike those that {self.path.name} was trained on"
            raise InputError(*(f"{lead}: {fault}." for fault in faults))
        side = side_of(chips.fields[spec.name] for spec in self.fields)
        if self.sizes and side and side <= LARGEST_LISTED and side not in self.sizes:
            nearest = min(self.sizes, key=lambda size: abs(size - side))
            raise InputError(
                f"{self.path.name} takes only chips whose size is {listed_sizes(self.sizes)}, and "
                f"these have {side}. Cut the chips with --size {nearest}."
            )

    def _fault(self, trained: Field, chips: Chips) -> str | None:
        name, recipe = trained.name, self.template.recipe
        if (spec := chips.fields.get(name)) is None:
            if recipe is None:
                return "it came from an imported dataset, so apply the model with --store"
            remedy = "--scenes or --stac" if name == TENSORS else f"--layer {name}=SOURCE"
            return f"there is no such field here, so give {remedy}"
        here, there = ([*map(spelling, each.channels)] for each in (spec, trained))
        # A layer's only band is named after its file, which may have any name.
        if len(here) != len(there) or (here != there and (name == TENSORS or len(here) > 1)):
            now, then = (", ".join(each.channels) for each in (spec, trained))
            return f"its bands are {now} here and {then} there"
        may_vary = recipe and recipe.steps.by_observation and spec.steps and trained.steps
        if spec.steps != trained.steps and not may_vary:
            return (
                f"it has {spec.steps} steps of time here and {trained.steps} there, so give "
                "--dates of the same length"
            )
        if recipe and chips.recipe and (fault := _time_fault(trained, recipe, chips.recipe)):
            return fault
        if scaling := self.template.statistics.scalings.get(name):
            # A layer's type follows its files. Only `Scale` makes use of its white level.
            uses_white = name == TENSORS or any(step.name == "Scale" for step in self.steps)
            found = chips.scaling(name)
            if not uses_white:
                found = replace(found, white_levels=scaling.white_levels)
            return found.difference(scaling, scaled=False)
        return None


def _time_fault(trained: Field, then: Recipe, now: Recipe) -> str | None:
    if trained.steps and now.steps.every != then.steps.every:
        return f"a step is {now.steps.every} here and {then.steps.every} there"
    if trained.steps and now.steps.days_short > then.steps.days_short:
        days = counted(now.steps.days_short - then.steps.days_short, "day")
        return f"its last step is {days} shorter here, so end the range that much later"
    layers = [{layer.name: layer for layer in each.layers} for each in (now, then)]
    # An index is computed from the scenes' composite.
    name = trained.name if trained.name in layers[1] else TENSORS
    here, there = (each[name].composite if name in each else None for each in layers)
    if here and there and here != there and not {here, there} <= _TYPICAL:
        return f"its composite is {here} here and {there} there"
    return None


def read_bundle(path: Path) -> Bundle | None:
    """Return a `.pt2` file's bundle, if it has one. This needs no PyTorch, and runs no code."""
    with opened(path) as members:
        if (member := members.get(f"extra/{FILE}")) is None:
            return None
        saved = json.loads(member.read_bytes())
        version = saved["version"]
    if version != VERSION:
        raise InputError(f"{path} is a bundle of version {version}. Upgrade chipmill to read it.")
    try:
        bundle = TypeAdapter(Bundle).validate_python(saved | {"path": path})
        # Both are built here only so that a fault is found early.
        _ = [step.transform() for step in bundle.steps], bundle.template.recipe
    except (ValueError, TypeError, LookupError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"The bundle {path} is damaged ({reason}). Save it again.") from error
    return bundle
