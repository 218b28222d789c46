"""A store's per-row values as one DataFrame."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from chipmill.model.arrays import Array
from chipmill.model.records import scene_records
from chipmill.store.layout import FLAGS

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


class Tabular(Protocol):
    """What this file needs of a store."""

    attributes: dict[str, Any]

    @property
    def columns(self) -> list[str]: ...

    def table(self) -> pa.Table: ...

    def __getitem__(self, name: str) -> Any: ...


# Columns that came after the first release. Where a user's column has such a name, it keeps it.
_YIELDING = ("acquired", "center_lon", "center_lat", "frame_crs")
_NO_NUMBER = ("na", "n/a", "nan", "null", "none")
# No leading zeros: 007 is a code.
_NUMBER = r"^[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"


def shown_names(store: Tabular, theirs: Iterable[str]) -> list[str]:
    """Name the user's columns apart from ours. `split` is ours even before there is one."""
    theirs = list(theirs)
    ours = {"seq", "split", *store.columns} - set(_YIELDING)
    taken, names = ours | set(theirs), []
    for name in theirs:
        if name in ours:
            while name in taken:
                name += "_input"
            taken.add(name)
        names.append(name)
    return names


def our_names(store: Tabular, theirs: Collection[str]) -> dict[str, str]:
    """Return our columns, by the names that they are shown under beside the user's."""
    found = {}
    for column in store.columns:
        name = column
        while column in _YIELDING and name in theirs:
            name += "_chipmill"
        found[name] = column
    return found


def meanings(store: Tabular, column: str) -> dict[int, str] | None:
    """Return the word for each code of one of our columns, or None if it holds plain numbers."""
    if column == "scene":
        return dict(enumerate(scene.id for scene in scene_records(store.attributes)))
    if column in FLAGS:
        return {int(code): code.name.lower() for code in FLAGS[column]}
    return None


def code_counts(store: Tabular, column: str) -> dict[str, int]:
    """Count the rows with each word of `status` or `split`."""
    counts = np.bincount(store[column][:], minlength=256)
    return {code.name.lower(): int(counts[code]) for code in FLAGS[column]}


def row_frame(store: Tabular) -> pd.DataFrame:
    import pandas as pd

    table = store.table()
    ours = {
        name: _readable(store[column][:], meanings(store, column))
        for name, column in our_names(store, table.column_names).items()
        if store[column].ndim == 1
    }
    frame = pd.DataFrame(ours, copy=False)
    if table.num_columns:
        theirs = table.to_pandas().reset_index(drop=True)
        theirs.columns = shown_names(store, map(str, theirs.columns))
        frame = pd.concat([frame, theirs], axis=1)
    return frame.rename_axis("seq")


def _readable(values: Array, words: dict[int, str] | None) -> Any:
    import pandas as pd

    if words is None:
        return values
    return pd.Categorical.from_codes(pd.Index(words).get_indexer(values), list(words.values()))


def typed(column: pa.Array, *, exact: bool = False) -> pa.Array | None:
    """Return a user's column as numbers if it holds nothing else, or as text, if it can be either.

    With `exact`, ids that floats would merge stay text: long whole numbers, or 1.1 beside 1.10.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = column.type
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    except pa.ArrowException:
        return None
    text = pc.if_else(pc.equal(text, ""), None, text)
    figures = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(_NO_NUMBER)), None, text)
    if not pc.all(pc.match_substring_regex(figures, _NUMBER)).as_py():
        return text
    figures = pc.utf8_ltrim(figures, "+")
    with suppress(pa.ArrowInvalid):
        return figures.cast(pa.int64())
    if exact and pc.any(pc.match_substring_regex(figures, r"^-?\d{16,}$")).as_py():
        return text
    if exact:
        fractions = pc.unique(figures.filter(pc.match_substring_regex(figures, r"\.\d*[1-9]0*$")))
        if len(pc.unique(pc.utf8_rtrim(fractions, "0"))) < len(fractions):
            return text
    return figures.cast(pa.float64())
