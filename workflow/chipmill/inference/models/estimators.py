"""Apply a scikit-learn estimator to each pixel that has data."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from chipmill.errors import InputError
from chipmill.inference.models.outputs import Outputs, class_dtype
from chipmill.inference.models.runners import Inputs, Runner
from chipmill.maps.tiles import readable_nodata
from chipmill.model.arrays import Array
from chipmill.model.bands import band_name
from chipmill.training.colour import spelling

log = logging.getLogger(__name__)


def is_estimator(model: Any) -> bool:
    """Tell whether a model is an estimator, or a method of one, such as `predict_proba`."""
    owner = getattr(model, "__self__", model)
    applies = hasattr(owner, "predict") or hasattr(owner, "transform")
    return applies and hasattr(owner, "get_params") and not isinstance(owner, type)


class PixelModel:
    """The estimator takes NCHW or NTCHW batches in which nodata is NaN.

    A pixel's features are the channels of each step in turn, and then those of the next field.
    """

    def __init__(self, model: Any) -> None:
        self._estimator = estimator = getattr(model, "__self__", model)
        name = "predict" if hasattr(estimator, "predict") else "transform"
        self._method = getattr(estimator, name) if model is estimator else model
        classes = getattr(estimator, "classes_", None)
        # An estimator with several targets has a list of classes for each.
        self._classes = classes if isinstance(classes, np.ndarray) else np.zeros(0)
        self._labels = self._method.__name__ == "predict" and len(self._classes) > 0
        self._values = np.arange(len(self._classes))
        if self._classes.dtype.kind in "iuf" and not (self._classes % 1).any():
            self._values = self._classes.astype(np.int64)
        self._has_warned = False
        self._columns: dict[tuple[str, ...], list[int]] = {}

    @property
    def runner(self) -> Runner:
        return Runner(call=self._call, describe=self._describe)

    def _describe(self, outputs: Outputs) -> Outputs:
        """Add the estimator's own classes."""
        names = [f"{each:g}" if isinstance(each, float) else str(each) for each in self._classes]
        if np.dtype(outputs.dtype).kind == "f":
            if outputs.shape[-1] != len(names):
                return outputs
            codes = dict(enumerate(self._values.tolist()))
            return replace(outputs, classes=dict(enumerate(names)), codes=codes)
        classes = dict(zip(self._values.tolist(), names, strict=True))
        return replace(outputs, classes=classes, nodata=_nodata(np.dtype(outputs.dtype)))

    def _call(self, inputs: Inputs) -> Array:
        planes = [each.reshape(len(each), -1, *each.shape[-2:]) for each in inputs.named.values()]
        pixels = np.moveaxis(np.concatenate(planes, axis=1), 1, -1)
        valid = np.isfinite(pixels).all(axis=-1)
        if not self._has_warned and np.isfinite(pixels[~valid]).any():
            self._has_warned = True
            log.warning(
                "Some pixels lack some of their features, as under a cloud in one step, and so get "
                "no value. Longer steps leave fewer gaps."
            )
        # Without any valid pixel, a made-up one tells the output's type and length.
        features = pixels[valid] if valid.any() else np.ones((1, pixels.shape[-1]), np.float32)
        found = self._numbers(np.asarray(self._method(self._table(features, inputs.bands))))
        found = found.reshape(len(features), -1)
        blank = np.nan if found.dtype.kind == "f" else _nodata(found.dtype)
        values = np.full((*valid.shape, found.shape[1]), blank, found.dtype)
        values[valid] = found[: valid.sum()]
        return np.moveaxis(values, -1, 1)

    def _numbers(self, found: Array) -> Array:
        if self._labels and found.ndim == 1:
            order = np.argsort(self._classes)
            values = self._values[order[np.searchsorted(self._classes, found, sorter=order)]]
            return values.astype(class_dtype(self._values.tolist()))
        return found.astype(np.int32 if found.dtype.kind in "biu" else np.float32)

    def _table(self, features: Array, bands: tuple[str, ...]) -> Any:
        """Give an estimator that was fitted on a DataFrame its columns, by name if they match."""
        if (count := getattr(self._estimator, "n_features_in_", len(bands))) != len(bands):
            raise InputError(
                f"It was fitted on {count} features, and a pixel has {len(bands)}: "
                f"{', '.join(bands)}. Choose them with --bands and --fields."
            )
        if (names := getattr(self._estimator, "feature_names_in_", None)) is None:
            return features
        import pandas as pd

        if bands not in self._columns:
            self._columns[bands] = _columns([*names], bands)
        return pd.DataFrame(features[:, self._columns[bands]], columns=names)


def _columns(names: list[str], bands: tuple[str, ...]) -> list[int]:
    stems = [name.removesuffix("_mean") for name in names]  # as `chipmill zonal` names them
    wanted, have = list(map(spelling, stems)), list(map(spelling, bands))
    if len(set(wanted)) == len(wanted) and set(wanted) == set(have):
        return [have.index(name) for name in wanted]
    lead = f"It was fitted on the columns {', '.join(names)}, and a pixel has {', '.join(bands)}."
    if all(map(band_name, stems)):
        raise InputError(f"{lead} Give --bands {','.join(stems)}.")
    log.warning("The estimator's columns are taken to be in the pixels' order. %s", lead)
    return list(range(len(names)))


def _nodata(dtype: np.dtype[Any]) -> int:
    return readable_nodata(np.iinfo(dtype).max, dtype.name)
