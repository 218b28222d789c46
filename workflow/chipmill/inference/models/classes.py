"""Which class of a store's label each of a model's outputs stands for."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from chipmill.errors import InputError
from chipmill.model.layer import FOOTPRINT
from chipmill.store.reading import Store
from chipmill.store.status import with_pixels
from chipmill.training.labels import MaskIds, read_labels


@dataclass(frozen=True, kw_only=True)
class Classes:
    """Each mapping's key is the model's number for a class: a score's index, or an integer."""

    codes: dict[int, int] = field(default_factory=dict)  # the label's own values
    names: dict[int, str] = field(default_factory=dict)
    colours: dict[int, str] = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The number of scores that a model has for these classes."""
        return max(self.codes, default=-1) + 1

    @classmethod
    def of(cls, store: Store, label: str, *, as_ids: bool) -> Classes:
        """`as_ids` says that the model learned ids from 0 in place of the label's codes."""
        codes, names = (_of_field if label in store.fields else _of_column)(store, label, as_ids)
        colours = store.manifest.colours.get(label, {})
        return cls(
            codes=codes,
            names={number: name for number, name in enumerate(names) if name},
            colours={n: colours[str(code)] for n, code in codes.items() if str(code) in colours},
        )

    @classmethod
    def for_scores(cls, store: Store, count: int) -> Classes:
        """Return the classes of the only label that a model with so many scores can be for."""
        labels = [f for f in store.fields.values() if f.role == "mask" and f.name != FOOTPRINT]
        found = []
        for name in (f.name for f in labels if np.dtype(f.dtype).kind != "f"):
            with suppress(InputError):  # it has too many values to be classes
                ways = (cls.of(store, name, as_ids=as_ids) for as_ids in (True, False))
                found += [each for each in ways if each.count == count][:1]
        return found[0] if len(found) == 1 else cls()


def _of_field(store: Store, label: str, as_ids: bool) -> tuple[dict[int, int], list[str]]:
    spec, names = store.fields[label], store.manifest.classes.get(label, [])
    if not spec.is_picture and spec.shape not in ((), (1,)):  # it has a value for each class
        return _codes(range(len(names)), names), names
    ids = MaskIds(store, spec)
    return (_ids(ids.codes), ids.classes) if as_ids else (_codes(ids.codes, names), names)


def _of_column(store: Store, label: str, as_ids: bool) -> tuple[dict[int, int], list[str]]:
    column = read_labels(store, [label], [label] if as_ids else [])[label]
    if (names := column.classes) is None:
        return _codes(np.unique(column.values[with_pixels(store)]).tolist(), []), []
    return _ids([*map(float, names)] if column.numeric else range(len(names))), names


def _ids(codes: Sequence[float]) -> dict[int, int]:
    """Return the code of each id. Codes with fractions fit no map of classes, so ids stay."""
    are_whole = not any(code % 1 for code in codes)
    return {number: int(code) if are_whole else number for number, code in enumerate(codes)}


def _codes(held: Sequence[float], names: Sequence[str]) -> dict[int, int]:
    """Return the codes that are classes, for a model that learned the codes themselves."""
    named = (code for code, name in enumerate(names) if name)
    return {code: code for code in sorted({*named, *(int(code) for code in held if code >= 0)})}
