"""Apply a model to chips."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from chipmill.errors import InputError, ModelError, Shortage
from chipmill.inference.models.bundles import read_bundle
from chipmill.inference.models.chips import Chips
from chipmill.inference.models.classes import Classes
from chipmill.inference.models.failures import explained, is_out_of_memory
from chipmill.inference.models.feeding import Feeder, Feeding
from chipmill.inference.models.opening import Loaded, Model
from chipmill.inference.models.outputs import Outputs, as_array, channels_last
from chipmill.inference.models.runners import Inputs, described
from chipmill.inference.models.seeding import seeded
from chipmill.inference.models.sizes import side_of
from chipmill.inference.models.watching import files_read
from chipmill.model.arrays import Array, Ints
from chipmill.model.fingerprint import fingerprint
from chipmill.model.layer import TENSORS
from chipmill.model.recipe import Recipe
from chipmill.store.reading import Store
from chipmill.training.buffers import Buffers
from chipmill.training.images import Channel, ImageInfo, Images, packed
from chipmill.training.nodata import marks_of
from chipmill.training.resampling import Method, resized

log = logging.getLogger(__name__)

# A default batch has about this many pixels, counting each step of time. A CPU gains nothing from
# more, and a network's activations take hundreds of bytes for each.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**21}
_MOST_CHIPS = 1024
_TRIAL_CHIPS = 2


class Predictor:
    """A model and how it is fed. It can be pickled, and loads the model once in each process.

    Call `trial` before all else. Threads may then call `predict` at once, and take turns in the
    model.
    """

    def __init__(self, model: Model, feeding: Feeding) -> None:
        self.model = model = _with_bundle_of(model, feeding.like)
        self.feeding, self._has_warned = feeding, False
        self.fields = feeding.fields or (TENSORS,)
        if model.per_pixel and (feeding.layout or feeding.preset):
            raise InputError("An estimator takes pixels. Leave out --layout and --preset.")
        if bundle := model.bundle:
            self.fields = tuple(spec.name for spec in bundle.fields)
            for name, own in (
                ("fields", self.fields),
                ("layout", bundle.layout),
                ("preset", bundle.preset),
            ):
                if getattr(feeding, name) not in (None, own):
                    raise InputError(
                        f"The bundle {bundle.path.name} has its own {name}. Leave out --{name}."
                    )

    @property
    def key(self) -> str:
        """A fingerprint of the model, and of all else here that changes its outputs."""
        bundle = self.model.bundle
        feeding = self.fields, self._feeder.layout, self.feeding.preset, bool(self.feeding.like)
        return fingerprint(
            self.model.key, *feeding, bundle and bundle.to_json(), [*self.outputs.codes.items()]
        )

    def fixed_side(self) -> int | None:
        """Return the only side of chips that a model's file takes, if it states one."""
        if self.model.bundle or not isinstance(self.model.source, Path):
            return None
        try:
            shape = self.model.loaded("cpu").runner.shape
        except ModelError as error:
            raise InputError(*error.args) from error.__cause__
        sides = shape[-3:-1] if (self.feeding.layout or "").endswith("C") else shape[-2:]
        is_fixed = len(shape) > 3 and isinstance(sides[0], int) and sides[0] > 0
        return sides[0] if is_fixed and sides[0] == sides[1] else None

    def choose_fields(self, recipe: Recipe) -> None:
        """Settle `fields` before any chip is cut, since a preset may take further layers."""
        if self.feeding.preset and not self.model.bundle:
            self.fields = Feeder.of(self.feeding, Chips.example(recipe), per_pixel=False).fields

    def trial(self, chips: Chips) -> Outputs:
        """Apply the model to a few chips on the CPU. Later outputs must match these in form."""
        model = self.model
        if model.bundle:
            model.bundle.check(chips)
            self._feeder = Feeder.of_bundle(model.bundle, chips)
        else:
            self._feeder = Feeder.of(self.feeding, chips, per_pixel=model.per_pixel)
        self.fields = self._feeder.fields
        try:
            loaded = model.loaded("cpu")
            with files_read() as paths:
                values = self._batch(loaded, chips, np.arange(len(chips))[:_TRIAL_CHIPS])
        except ModelError as error:
            raise InputError(*error.args) from error.__cause__
        model.add_files(paths)
        outputs = Outputs(shape=values.shape[1:], dtype=values.dtype.name)
        self._returned = outputs = self._with_classes(loaded.runner.describe(outputs))
        are_ids = outputs.codes and values.dtype.kind != "f"
        self.outputs: Outputs = outputs.coded(outputs.codes) if are_ids else outputs
        return self.outputs

    def _with_classes(self, outputs: Outputs) -> Outputs:
        bundle, like, count = self.model.bundle, self.feeding.like, outputs.shape[-1]
        scores = count if np.dtype(outputs.dtype).kind == "f" else None
        if bundle and bundle.scores == scores and (scores or count == 1):
            found = bundle.classes
        elif scores and self.feeding.classes and like and not like.endswith(".pt2"):
            found = Classes() if outputs.classes else Classes.for_scores(Store(like), scores)
        else:
            return outputs
        if not found.codes:
            return outputs
        return replace(outputs, classes=found.names, colours=found.colours, codes=found.codes)

    def predict(self, chips: Chips) -> Array:
        """Return (N, h, w, K) or (N, K)."""
        if self.model.bundle:
            self.model.bundle.check(chips)
        device, wanted = self.feeding.device, self._returned
        loaded, size = self.model.loaded(device), self._batch_size(chips)
        results, done = np.empty((len(chips), *wanted.shape), wanted.dtype), 0
        while done < len(chips):
            values = self._batch(loaded, chips, np.arange(done, min(done + size, len(chips))))
            if values.shape[1:] != wanted.shape or not _fits(values, wanted.dtype):
                raise ModelError(
                    f"The model {self.model.name} gave {wanted.dtype} {wanted.shape} for a chip at "
                    f"first, and now {described(values[0])}. Every batch must give the same kind."
                )
            results[done : done + len(values)] = values
            done += len(values)
        return results if wanted is self.outputs else self._coded(results)

    def _coded(self, numbers: Array) -> Array:
        """Turn the integers that the model returns into the label's codes."""
        outputs = self.outputs
        known, codes = np.array(sorted(outputs.codes.items())).T
        places = np.searchsorted(known, numbers).clip(max=len(known) - 1)
        values, is_other = codes.astype(outputs.dtype)[places], known[places] != numbers
        values[is_other] = outputs.nodata
        if is_other.any() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The model returned %d, which is none of its classes, and so becomes nodata.",
                numbers[is_other][0],
            )
        return values

    def _batch_size(self, chips: Chips) -> int:
        pixels = self._side(chips) ** 2 * max(1, *(chips.fields[n].steps for n in self.fields))
        default = np.clip(_BATCH_PIXELS[self.feeding.device] // pixels, 1, _MOST_CHIPS)
        return self.feeding.batch_size or int(default)

    def _side(self, chips: Chips) -> int:
        """Return the chips' side, or 256 as a guess if they are no images of one size."""
        specs = (chips.fields[name] for name in self.fields)
        return max((spec.picture[0] or 0 for spec in specs if spec.is_picture), default=0) or 256

    def _batch(self, loaded: Loaded, chips: Chips, rows: Ints) -> Array:
        """Return the outputs of as many of the first rows as the model and the memory allow."""
        runner, name = loaded.runner, self.model.name
        while True:
            rows = rows[: min(loaded.most, runner.most)]
            padded = np.pad(rows, (0, max(0, runner.least - len(rows))), "edge")
            inputs = self._feeder.batch(chips, padded)
            try:
                # A model may make its weights only when it is first called.
                with loaded.turn, seeded() if loaded.is_new else nullcontext():
                    returned, loaded.is_new = runner.call(inputs), False
                    return self._arranged(returned, inputs, len(padded), chips)[: len(rows)]
            except ModelError:
                raise
            except (Exception, SystemExit) as error:
                if not is_out_of_memory(error):
                    text = f"The model {name} failed on {inputs}.{explained(error)}"
                    raise ModelError(text) from error
                if len(rows) <= runner.least:
                    raise Shortage(
                        f"The model {name} ran out of memory on its smallest batch, {inputs}. "
                        "Take a smaller --size, or fewer --workers. Finished work is kept."
                    ) from error
            loaded.most = max(runner.least, len(rows) // 2)
            log.warning("The model ran out of memory, so a batch now has %d chips.", loaded.most)

    def _arranged(self, returned: object, inputs: Inputs, rows: int, chips: Chips) -> Array:
        """Check an output, and return a copy of it, since the model may write to it again."""
        side, is_last = self._side(chips), self._feeder.layout.endswith("C")
        seen = next(iter(inputs.named.values())).shape[-2 if is_last else -1]
        try:
            values = channels_last(as_array(returned), rows, {side, seen}, may_be_last=is_last)
            has_pixels = values.ndim == 4 and values.shape[1] > 1
            if has_pixels and side_of(chips.fields[name] for name in self.fields):
                if self._feeder.crops:
                    raise InputError(
                        "Its transforms crop each chip, so these pixels cannot be placed on the "
                        "chip. Save the bundle with a loader of chips like these, or without Crop."
                    )
                if side % values.shape[1] or side != seen == values.shape[1]:
                    return _resized(values, side, self._feeder.resizing or "bilinear")
        except InputError as error:
            raise ModelError(
                f"The model {self.model.name} was given {inputs}, and returned "
                f"{described(returned)}. {error}"
            ) from None
        return values.copy(order="K")


def _with_bundle_of(model: Model, like: str | None) -> Model:
    """Feed a model as the bundle that `--like` names feeds its own."""
    if model.bundle or not like or not like.endswith(".pt2"):
        return model
    if (bundle := read_bundle(Path(like))) is None:
        return model
    if not model.per_pixel:
        return replace(model, bundle=replace(bundle, sizes=None))
    if bundle.steps or bundle.preset:
        raise InputError(
            f"An estimator cannot be given the transforms of {like}. Give --like the store that it "
            "was fitted on."
        )
    return model


def _fits(values: Array, dtype: str) -> bool:
    """A GPU may give floats of another width, but integers must not be cut short."""
    return np.can_cast(values.dtype, dtype, "same_kind" if values.dtype.kind == "f" else "safe")


def _resized(values: Array, side: int, method: Method) -> Array:
    """Bring the output for a chip that a transform resized back to the chip's own pixels."""
    (count, *size, depth), buffers = values.shape, Buffers(keep=0)
    channels, ones = (Channel(""),) * depth, np.ones((1, depth))
    plane = packed(np.ascontiguousarray(values), np.tile(size, (count, 1)), marks_of(None, depth))
    info = ImageInfo(role="image", channels=channels, white=ones, unit=ones)
    field = Images.whole(plane, info, False, (size[0], size[1]))
    is_float = values.dtype.kind == "f"
    back = resized(field, (side, side), method if is_float else "nearest", buffers)
    return np.asarray(back.arrays(buffers))
