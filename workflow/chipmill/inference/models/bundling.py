"""Find what a bundle must hold, so that its model gets the numbers that a loader gave it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from chipmill.errors import InputError, wrong_kind
from chipmill.inference.models.bundles import TRANSFORMS, Bundle, SavedStep
from chipmill.inference.models.chips import StoredChips
from chipmill.inference.models.classes import Classes
from chipmill.inference.models.feeding import Feeder
from chipmill.inference.models.outputs import channels_last
from chipmill.inference.models.runners import Inputs, described
from chipmill.inference.models.sizes import side_of, without_crops
from chipmill.model.arrays import Array
from chipmill.model.layer import FOOTPRINT, TENSORS
from chipmill.training.batch import Transform
from chipmill.training.custom import Apply
from chipmill.training.geometry import Crop
from chipmill.training.loader import Loader
from chipmill.training.pipeline import Pipeline, unaugmented
from chipmill.training.reference import Reference
from chipmill.training.selection import Names, listed
from chipmill.training.standardize import Standardize
from chipmill.training.targets import AsTarget
from chipmill.training.template import Template

log = logging.getLogger(__name__)

_ROWS_COMPARED = 4


class Bundler:
    """Takes a `Loader`, its `to_torch()`, or a `DataModule`."""

    def __init__(self, given: Any, inputs: Names) -> None:
        task = getattr(given, "_task", None)
        loader = task.loader("all", world_size=1) if task else getattr(given, "loader", given)
        if not isinstance(loader, Loader):
            raise wrong_kind("loader", "a chipmill Loader or DataModule", given)
        self._loader, self._store, self._task = loader, loader.store, task
        spec = replace(loader._spec, steps=unaugmented(loader._spec.steps), views=None)
        rows = loader._rows[np.linspace(0, len(loader._rows) - 1, _ROWS_COMPARED).astype(int)]
        self.chips = StoredChips.of(self._store, rows)
        pipeline = Pipeline(self._store, spec, 0)
        self._made, self._steps = pipeline.make(rows, 0, 0), spec.steps
        self._preset = task.preset if task else None
        read = [*pipeline._sources, *pipeline._data]
        targets = [step.field for step in spec.steps if isinstance(step, AsTarget)]
        self.bundle = Bundle(
            template=replace(Template.of(self._store), statistics=spec.statistics),
            fields=(),
            inputs=self._preset.fields if self._preset else self._inputs(inputs),
            layout=spec.layout,  # type: ignore[arg-type]
            lowres=spec.lowres,
            preset=self._preset.preset.name if self._preset else None,
            level=self.chips.level,
            pixel_metres=self._pixel_metres(),
        )
        self._keep_only_needed([name for name in read if name not in targets])
        self.bundle = replace(self.bundle, side=side_of(self.bundle.fields))

    def _inputs(self, named: Names) -> tuple[str, ...]:
        """Return the model's inputs, by the names that they have before `keys` renames them."""
        names = {key: name for name, key in self._task.keys.items()} if self._task else {}
        offered = names or {name: name for name in self._made}
        images = [name for name, spec in self._store.fields.items() if spec.role == "image"]
        default = next((n for n in ("image", TENSORS, *images) if n in offered), "image")
        keys = [default] if named is None else listed(named)
        if not keys or {*keys} - {*offered}:
            raise InputError(
                f"Say which keys of a batch the model takes, with fields=. A batch has: "
                f"{', '.join(offered)}."
            )
        self._keys = tuple(keys)
        return tuple(offered[key] for key in keys)

    def _pixel_metres(self) -> tuple[float, float] | None:
        sizes = self.chips.pixel_metres
        if sizes is None or not np.isfinite(sizes).any():
            return None
        every = StoredChips.of(self._store, self._loader._rows).pixel_metres
        assert every is not None
        return float(np.nanmin(every)), float(np.nanmax(every))

    def _keep_only_needed(self, read: list[str]) -> None:
        """Leave out each field without which the model's inputs stay the same, such as a label."""
        pictures = [name for name in read if self._store.fields[name].is_picture]
        kept = [name for name in read if name in pictures or name in self.bundle.inputs]
        for name in sorted(kept, key=lambda name: self._store.fields[name].role == "image"):
            with suppress(InputError, KeyError):
                if self._gives_the_loaders(self._reading([n for n in kept if n != name])):
                    kept.remove(name)
        self.bundle = self._reading(kept)
        with suppress(KeyError):
            if self._gives_the_loaders(self.bundle):
                return
        raise InputError(
            f"A bundle cannot make {', '.join(self.bundle.inputs)} as this loader does. Its inputs "
            "must come from the store's fields, and not from columns or targets."
        )

    def _reading(self, names: Collection[str]) -> Bundle:
        """Return the bundle that reads these fields, without the steps that are for others."""
        dropped, steps = {*self._store.fields, *self._loader._pipeline._labels} - {*names}, []
        for step in self._steps:
            named: Any = step.field if isinstance(step, Apply) else getattr(step, "fields", None)
            left = [name for name in listed(named or []) if name not in dropped]
            if isinstance(step, AsTarget | Standardize) or (named and not left):
                continue
            steps.append(_saved(step, left or None))
        fields = tuple(self._store.fields[name] for name in names)
        return replace(self.bundle, fields=fields, steps=tuple(steps))

    def _gives_the_loaders(self, bundle: Bundle) -> bool:
        made = Feeder.of_bundle(bundle, self.chips).arrays(self.chips, np.arange(len(self.chips)))[
            0
        ]
        return all(np.array_equal(made[n], self._made[n], equal_nan=True) for n in bundle.inputs)

    @property
    def feeder(self) -> Feeder:
        """The model is given the middle of each of the store's chips, at the bundle's size."""
        bundle = self._with_keys(self.bundle)
        if bundle.side and bundle.side != side_of(bundle.fields):
            crop = SavedStep.of(Crop(bundle.side, center=True))
            bundle = replace(bundle, steps=(crop, *bundle.steps), side=None)
        return Feeder.of_bundle(bundle, self.chips)

    def suit(self, outputs: Array) -> None:
        """Give a model that returns pixels whole chips, which are as large as its crops were."""
        bundle = self.bundle
        if bundle.side and outputs.ndim > 2 and outputs.shape[-2] > 1:
            side, steps = without_crops([step.transform() for step in bundle.steps], bundle.side)
            self.bundle = replace(bundle, side=side, steps=tuple(map(SavedStep.of, steps)))

    def _with_keys(self, bundle: Bundle) -> Bundle:
        return bundle if self._preset else replace(bundle, keys=self._keys)

    def batch(self, size: int) -> Inputs:
        return self.feeder.batch(self.chips, np.arange(size) % len(self.chips))

    def finish(self, outputs: Array, classes: str | Sequence[str] | None) -> Bundle:
        """Add what depends on the model's outputs, and leave out the user's paths and labels."""
        bundle, names = self._with_keys(self.bundle), [spec.name for spec in self.bundle.fields]
        template, steps = bundle.template, bundle.steps
        settings = template.settings and template.settings | {
            "layers": [layer for layer in template.settings["layers"] if layer["name"] in names]
        }
        if settings and bundle.side:
            settings["size"] = bundle.side
        template = Template(
            settings=settings,
            statistics=_narrowed(template.statistics, names),
            sources={name: source for name, source in template.sources.items() if name in names},
            classes={name: each for name, each in template.classes.items() if name in names},
        )
        steps = tuple(
            replace(step, statistics=step.statistics and _narrowed(step.statistics, names))
            for step in steps
        )
        count = self._count(outputs)
        scores = count if outputs.dtype.kind == "f" else None
        # One float is a measurement, and several integers are not one class.
        has_classes = (count > 1) == (scores is not None)
        found = self._classes(scores, classes) if has_classes or classes else Classes()
        return replace(bundle, template=template, steps=steps, classes=found, scores=scores)

    def _count(self, outputs: Array) -> int:
        """Return the number of values for each pixel or chip. Refuse what cannot be written."""
        seen = next(iter(self.batch(2).named.values())).shape[-2 if self._is_last else -1]
        sides, rows = {seen, self.bundle.side or seen}, len(outputs)
        try:
            return int(channels_last(outputs, rows, sides, may_be_last=self._is_last).shape[-1])
        except InputError as error:
            raise InputError(f"The model returned {described(outputs)}. {error}") from None

    def _classes(self, scores: int | None, given: str | Sequence[str] | None) -> Classes:
        if not isinstance(given, str | None):
            return self._named_classes(scores, [*map(str, given)])
        if len(labels := self._labels(given)) > 1:
            raise InputError(
                f"Say which of {', '.join(labels)} the model predicts, as in classes={labels[0]!r}."
            )
        found = self._classes_of(labels[0]) if labels else Classes()
        # A loader's label of plain numbers may be for another model, unless the count fits.
        if not (given or self._task or found.names or found.colours or scores == found.count):
            return Classes()
        if scores in (None, found.count) or not found.codes:
            return found
        if scores and scores > 1:
            log.warning(
                "The bundle has no classes, since the model has %d outputs and %s needs %d. Name "
                "the outputs with classes=[...].", scores, labels[0], found.count
            )  # fmt: skip
        return Classes()

    def _named_classes(self, scores: int | None, names: list[str]) -> Classes:
        if scores not in (None, len(names)):
            raise InputError(f"classes has {len(names)} names for the model's {scores} outputs.")
        labels = self._labels(None)
        found = self._classes_of(labels[0]) if len(labels) == 1 else Classes()
        if found.count != len(names):
            found = Classes(codes={number: number for number in range(len(names))})
        return replace(found, names=dict(enumerate(names)))

    def _classes_of(self, label: str) -> Classes:
        as_ids = label in listed(self._loader._spec.categorical or [])
        return Classes.of(self._store, label, as_ids=as_ids)

    @property
    def _is_last(self) -> bool:
        return self.bundle.layout.endswith("C")

    def _labels(self, given: str | None) -> list[str]:
        """Return the labels of classes that the model may have been trained for."""
        store, task = self._store, self._task
        names = {*self._loader.classes, *store.manifest.colours} & self._made.keys()
        names -= {spec.name for spec in self.bundle.fields}
        if task:
            unnamed = {name for name, target in task.targets.items() if target.num_classes}
        else:
            masks = (spec for spec in store.fields.values() if spec.role == "mask")
            unnamed = {spec.name for spec in masks if np.dtype(spec.dtype).kind != "f"}
        unnamed = unnamed & self._made.keys() - {FOOTPRINT, *(f.name for f in self.bundle.fields)}
        if given is None:
            wanted = {*task.main_targets} if task and task.main_targets else names | unnamed
            unnamed &= wanted
            return sorted(names & wanted or (unnamed if len(unnamed) == 1 else ()))
        if given not in names | unnamed:
            raise InputError(
                f"classes: the loader has no label {given!r} with classes. It has: "
                f"{', '.join(sorted(names | unnamed)) or 'none'}."
            )
        return [given]


def _saved(step: Transform, fields: list[str] | None) -> SavedStep:
    if type(step) not in TRANSFORMS.values():
        function = getattr(step, "function", step)
        raise InputError(
            f"A bundle holds no code, so it cannot hold the transform "
            f"{getattr(function, '__name__', function)}. Move that work into the model, or give "
            "save_model a loader without it."
        )
    saved = SavedStep.of(step)
    return replace(saved, settings=saved.settings | {"fields": fields}) if fields else saved


def _narrowed(statistics: Reference, names: Collection[str]) -> Reference:
    return Reference(
        source=PurePath(statistics.source).name,
        entries={k: v for k, v in statistics.entries.items() if k.partition("/")[0] in names},
        bands={name: bands for name, bands in statistics.bands.items() if name in names},
        scalings={name: each for name, each in statistics.scalings.items() if name in names},
    )
