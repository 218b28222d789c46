"""A user's columns as they leave the store."""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

from chipmill.store.reading import Store
from chipmill.store.rows import typed


def exported(store: Store, column: pa.Array) -> pa.Array | None:
    """Like `typed`, but a table may write its numbers with decimal commas."""
    values = typed(column, exact=True)
    if values is None or not pa.types.is_large_string(values.type):
        return values
    if _has_decimal_commas(store):
        dotted = pc.replace_substring(pc.replace_substring(values, ".", " "), ",", ".")
        numbers = typed(dotted, exact=True)
        if numbers is not None and pa.types.is_floating(numbers.type):
            return numbers
    return values


def _has_decimal_commas(store: Store) -> bool:
    """By itself, `1,2` might be a list. The positions show how the table writes numbers."""
    name = (store.attributes.get("points") or {}).get("x")
    cells = store.table([name]).column(0)[:1000].to_pylist() if name in store.table_columns else ()
    return any(re.fullmatch(r"-?\d+,(\d\d?|\d{4,})", str(cell)) for cell in cells)
