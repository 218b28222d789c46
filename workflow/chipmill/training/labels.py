"""A store's per-row columns as numbers to train on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from chipmill.errors import InputError
from chipmill.model.arrays import Array, Bools
from chipmill.store.reading import Store
from chipmill.store.rows import meanings, our_names, shown_names
from chipmill.store.status import with_pixels

if TYPE_CHECKING:
    import pyarrow as pa

_NO_NUMBER = ("na", "n/a", "nan", "null", "none")
# No leading zeros: 007 is a code.
_NUMBER = r"^[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"


@dataclass(frozen=True, slots=True)
class Label:
    """A value for every row of the store, and the names of the classes if the values are ids."""

    values: Array
    classes: list[str] | None = None


def read_labels(store: Store, names: list[str]) -> dict[str, Label]:
    """Return columns by their names in `store.rows`. No split or selection changes a class id."""
    if not names:
        return {}
    own = store.table_columns
    ours, theirs = our_names(store, own), dict(zip(shown_names(store, own), own, strict=True))
    table, usable = store.table([theirs[n] for n in names if n in theirs]), with_pixels(store)
    labels = {}
    for name in names:
        if name in ours:
            words = meanings(store, name) if name != "split" else None
            classes = store.attributes.get("classes", {}).get(name)
            values = store[ours[name]][:]
            if values.dtype.kind == "M":  # as seconds since 1970
                values = np.where(np.isnat(values), np.nan, values.astype(np.int64))
            values = values.astype(np.int64) if values.dtype.kind in "iub" else values
            labels[name] = Label(values, list(words.values()) if words else classes)
        elif name in theirs:
            labels[name] = _label(name, table.column(theirs[name]).combine_chunks(), usable)
        else:
            raise InputError(
                f"{store.path} has no column {name!r}. It has: {', '.join([*theirs, *ours])}."
            )
    return labels


def _label(name: str, column: pa.Array, usable: Bools) -> Label:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = column.type
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return Label(_numbers(column, usable))
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    except pa.ArrowException as error:
        raise InputError(
            f"The column {name!r} holds {kind}, which is neither a number nor a class. Look it up "
            "in store.rows by the batch's seq."
        ) from error
    text = pc.if_else(pc.equal(text, ""), None, text)
    figures = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(_NO_NUMBER)), None, text)
    if pc.all(pc.match_substring_regex(figures, _NUMBER)).as_py():
        figures = pc.utf8_ltrim(figures, "+")
        try:
            return Label(_numbers(figures.cast(pa.int64()), usable))
        except pa.ArrowInvalid:
            return Label(_numbers(figures.cast(pa.float64()), usable))
    classes = pc.unique(text).drop_null().sort()
    ids = pc.index_in(text, classes).fill_null(-1).to_numpy().astype(np.int64)
    return Label(ids, classes.to_pylist())


def _numbers(column: pa.Array, usable: Bools) -> Array:
    """Return int64, or float32 if there are fractions or a row with pixels has no value."""
    import pyarrow as pa

    gaps = column.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_floating(column.type) or (gaps & usable).any():
        return column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    return column.cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
