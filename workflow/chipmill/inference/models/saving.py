"""Save a model with all that its training loader did to the chips."""

from __future__ import annotations

import inspect
import io
import json
import logging
import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.errors import InputError, path_of, require, wrong_kind
from chipmill.inference.models import bundles, mlm
from chipmill.inference.models.archives import checked_copy
from chipmill.inference.models.bundling import Bundler
from chipmill.inference.models.exported import exported_runner
from chipmill.inference.models.failures import explained
from chipmill.inference.models.outputs import as_array, main_part
from chipmill.inference.models.runners import Inputs, Runner, as_tensors, described
from chipmill.inference.models.sizes import LARGEST_LISTED, listed_sizes
from chipmill.model.arrays import Array
from chipmill.store.publishing import publishing
from chipmill.training.feed import each_array
from chipmill.training.selection import Names

log = logging.getLogger(__name__)

# The share of the outputs' range by which a saved model may differ. GPUs round more than CPUs.
_TOLERANCE = 0.01
_REMEDY = "Load it in a Python file, and give `chipmill predict` file.py:name and --like STORE."


def save_model(
    model: Any,
    loader: Any,
    path: str | os.PathLike[str],
    *,
    fields: Names = None,
    classes: str | Sequence[str] | None = None,
) -> Path:
    """Save a PyTorch model as a bundle, which `predict` applies given only a place and dates.

    The bundle holds the store's settings, and the loader's layout, statistics and transforms
    without the random ones. It is saved only if it gives the model's own outputs.

    Args:
        loader: The `Loader` or `DataModule` that the model was trained or validated with.
        fields: The keys of a batch that the model takes, as a dict if there are several. By
            default it takes `image` if a batch has that, and else `tensors`.
        classes: The label that the model predicts, or a name for each of its outputs. By default
            it is the loader's only label with classes.
    """
    torch, target = require("torch", "torch"), path_of(path, "path")
    if not isinstance(model, torch.nn.Module):
        raise wrong_kind("model", "a torch.nn.Module", model)
    if target.suffix != ".pt2":
        raise InputError(f"A bundle's name ends in .pt2, which {target.name} does not.")
    bundler = Bundler(loader, fields)
    modes = [(module, module.training) for module in model.modules()]
    try:
        wrapper = _wrapped(model.eval(), bundler.batch(2).keywords)
        bundler.suit(_apply(wrapper, bundler.batch(3)))
        expected = _apply(wrapper, bundler.batch(3))
        bundle = bundler.finish(expected, classes)
        metadata = mlm.metadata(target.stem, model, bundler, bundle, expected)
        with publishing(target) as draft:
            runner = _write_program(draft, wrapper, bundler, expected)
            bundle = replace(bundle, sizes=_sizes(runner, bundler))
            with zipfile.ZipFile(draft, "a") as extras:
                extras.writestr(zipfile.ZipInfo(f"model/extra/{bundles.FILE}"), bundle.to_json())
                extras.writestr(zipfile.ZipInfo("model/extra/mlm-metadata"), json.dumps(metadata))
    finally:
        for module, training in modes:
            module.training = training
    if bundle.sizes and len(bundle.sizes) < LARGEST_LISTED - 1:
        log.warning("%s takes only chips whose size is %s.", target, listed_sizes(bundle.sizes))
    return target


def _wrapped(model: Any, keywords: Iterable[str]) -> Any:
    torch = require("torch", "torch")

    class Bundled(torch.nn.Module):  # type: ignore[name-defined]
        """Returns one tensor, since a framework's own output type could not be loaded safely."""

        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, image: Any, **keywords: Any) -> Any:
            return main_part(self.model(image, **keywords))

    # The guards that PyTorch writes for the entries of `**keywords` fail when they are checked.
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", "image", *keywords)]
    Bundled.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Bundled()


def _tensors(wrapper: Any, inputs: Inputs) -> tuple[Any, dict[str, Any]]:
    weights = next(wrapper.parameters(), None)
    return as_tensors(inputs, "cpu" if weights is None else weights.device)


def _apply(wrapper: Any, inputs: Inputs) -> Array:
    image, keywords = _tensors(wrapper, inputs)
    try:
        with require("torch", "torch").no_grad():
            return as_array(wrapper(image, **keywords))
    except Exception as error:
        raise InputError(
            f"The model failed on {inputs}. If it takes other keys of a batch, name them with "
            f"fields=.{explained(error)}"
        ) from error


def _write_program(draft: Path, wrapper: Any, bundler: Bundler, expected: Array) -> Runner:
    """Export for any size of chip, or else for any size of batch, or else for one shape."""

    def attempt(free_axes: int | None) -> Runner:
        try:
            archive = _export(wrapper, bundler.batch(2), free_axes)
        except Exception as error:
            text = f"torch.export cannot export this model. {_REMEDY}{explained(error)}"
            raise InputError(text) from error
        draft.write_bytes(archive.getbuffer())
        try:
            # The copy has no pickle, no training chip and no path of a source file.
            copy = checked_copy(draft, is_new=True)
        except InputError as error:
            raise InputError(f"This model cannot be saved. {error} {_REMEDY}") from None
        draft.write_bytes(copy.getbuffer())
        return _compared(draft, bundler, expected)

    for free_axes in (None, 1):
        try:
            return attempt(free_axes)
        except InputError as error:
            log.debug("The model is exported again, with more of its shape fixed. %s", error)
    return attempt(0)


def _export(wrapper: Any, inputs: Inputs, free_axes: int | None) -> io.BytesIO:
    """Let the first few axes of each input, or all, take any length that the model allows."""
    torch = require("torch", "torch")
    image, keywords = _tensors(wrapper, inputs)
    shapes = torch.export.ShapesCollection()

    def free(tensor: Any) -> None:
        if tensor.ndim > 1:  # any other is the same for all chips
            axes = [axis for axis, length in enumerate(tensor.shape[:free_axes]) if length > 1]
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)

    each_array(free, (image, keywords))
    dynamic = shapes.dynamic_shapes(wrapper, (image,), keywords)
    with torch.no_grad():
        program = torch.export.export(wrapper, (image,), keywords, dynamic_shapes=dynamic)
    torch.export.save(program, archive := io.BytesIO())
    return archive


def _sizes(runner: Runner, bundler: Bundler) -> tuple[int, ...] | None:
    """Return the sides of the chips for which the exported graph holds."""
    own, feeder, fits = bundler.bundle.side, bundler.feeder, runner.fits
    if not own or not fits or any(step.name == "Crop" for step in bundler.bundle.steps):
        return None
    inputs = bundler.batch(runner.least)

    def takes(side: int) -> bool:
        def resized(values: Array) -> Array:
            shape = [*values.shape]
            axes = slice(-3, -1) if feeder.layout.endswith("C") else slice(-2, None)
            if values.ndim > 3:
                shape[axes] = [round(length * (side / own)) for length in shape[axes]]
            return np.broadcast_to(np.float32(0), shape)

        return fits(replace(inputs, image=each_array(resized, inputs.image)))

    return tuple(side for side in range(1, LARGEST_LISTED + 1) if takes(side))


def _compared(draft: Path, bundler: Bundler, expected: Array) -> Runner:
    """Refuse a bundle that does not give the model's outputs, on a batch of another size."""
    try:
        runner = exported_runner(draft, "cpu")
        inputs = bundler.batch(min(max(len(expected), runner.least), runner.most))
        found = as_array(runner.call(inputs))[: len(expected)]
    except Exception as error:
        raise InputError(f"Once exported, the model fails. {_REMEDY}{explained(error)}") from error
    expected = expected[: len(found)]
    margin = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if found.shape != expected.shape or not (
        np.isclose(found, expected, 0, margin, equal_nan=True).mean() > 1 - _TOLERANCE
    ):
        raise InputError(
            f"Once exported, the model gives other values than its own {described(expected)}, so "
            "it is not saved. It may draw random numbers, or keep a state between calls."
        )
    return runner
