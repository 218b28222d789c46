"""Recognise a model by its outputs, which may change while its code and its files do not."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from chipmill.inference.models import Chips, Predictor
from chipmill.model.arrays import Array, Floats
from chipmill.model.fingerprint import fingerprint
from chipmill.store.publishing import publishing

_SUMS = 32
# The relative change that another processor may cause. Among classes, it can tip a few near ties.
_FLOAT_ROUNDING, _INTEGER_ROUNDING = 2e-4, 2e-2


@dataclass(frozen=True, slots=True)
class Signature:
    """A few sums of a model's outputs for the trial's chips."""

    inputs: str  # a fingerprint of those chips
    sums: tuple[float, ...]  # none if the model is random by design
    tolerance: float

    @classmethod
    def of(cls, predictor: Predictor, chips: Chips, values: Array) -> Signature:
        """`values` are the outputs for `chips`. The model is called again to see if it repeats."""
        rows, nodata = np.arange(len(chips)), predictor.outputs.nodata
        fields = (name for name in predictor.fields if not chips.fields[name].ragged)
        inputs = fingerprint(*(chips.values(name, rows) for name in fields))
        first, second = (_sums(each, nodata) for each in (values, predictor.predict(chips)))
        rounding = _FLOAT_ROUNDING if values.dtype.kind == "f" else _INTEGER_ROUNDING
        tolerance = rounding * float(np.linalg.norm(first))
        if np.linalg.norm(first - second) > tolerance / 4:
            return cls(inputs, (), 0)
        return cls(inputs, tuple(float(f"{each:.7g}") for each in first), float(f"{tolerance:.2g}"))

    def __str__(self) -> str:
        return json.dumps(astuple(self), separators=(",", ":"))

    def matches(self, saved: str) -> bool:
        """Tell whether a saved signature may be of the same model."""
        with suppress(ValueError, TypeError):
            inputs, sums, _ = json.loads(saved)
            if inputs != self.inputs:
                return True  # Outputs for other chips cannot be compared.
            is_alike = len(sums) == len(self.sums)
            return is_alike and bool(np.linalg.norm(np.subtract(sums, self.sums)) <= self.tolerance)
        return False

    def name_in(self, folder: Path, key: str) -> str:
        """Return the name under which a work folder knows this model. A new one is saved there."""
        for file in sorted(folder.glob(f"trial-{key}-*.json")):
            if self.matches(file.read_text(errors="replace")):
                return file.stem
        file = folder / f"trial-{key}-{fingerprint(str(self))}.json"
        with publishing(file) as draft:
            draft.write_text(str(self))
        return file.stem


def _sums(values: Array, nodata: int | None) -> Floats:
    """Add the values up with fixed random signs, which roughly keeps the distance between two."""
    flat = np.where(np.isfinite(values) & (values != nodata), values, 0).reshape(-1)
    # Unlike a Generator, a RandomState gives the same numbers in every version of NumPy.
    signs = np.random.RandomState(0).randint(0, 2, len(flat), np.int8) * 2.0 - 1
    return np.array([each.sum() for each in np.array_split(flat * signs, _SUMS)])
