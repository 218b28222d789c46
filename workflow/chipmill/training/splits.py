"""Dividing a store's rows into train, val and test."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from chipmill.errors import InputError
from chipmill.model.arrays import Array, Floats, Ints
from chipmill.model.schema import Split
from chipmill.progress import counted
from chipmill.store import updates
from chipmill.store.reading import Store
from chipmill.store.rows import code_counts
from chipmill.store.status import SPLITS
from chipmill.training.draws import shuffled, whole_number
from chipmill.training.ground import Footprints, footprints
from chipmill.training.selection import StoreLike, refreshed, split_rows
from chipmill.training.statistics import is_stale

log = logging.getLogger(__name__)

_FRACTIONS, _SEED = (0.6, 0.2, 0.2), 42
_TRIES, _FEW_BLOCKS = 50, 10_000


def split(
    store: StoreLike,
    fractions: Sequence[float] = _FRACTIONS,
    *,
    seed: int = _SEED,
    block: float | None = None,
    subset: float = 1.0,
    replace: bool = False,
) -> dict[str, int]:
    """Save a split of the rows that have pixels, and return how many rows each part got.

    `fractions` are those of train, val and test. `subset` uses only that share of the rows.
    `block` splits by squares of so many metres, and leaves out the rows that would put ground in
    two parts. A split that came with the dataset stays unless `replace` is given.
    """
    shares = _checked(fractions, block, subset)
    how: dict[str, Any] = {"method": "random" if block is None else "block"}
    how |= {"fractions": shares.tolist(), "seed": whole_number("seed", seed, 0), "subset": subset}
    store = refreshed(store)
    present = store.attributes["splits"].get(store.split_id, {})
    if present.get("method") == "dataset" and not replace:
        message = (
            f"{store.path} came with its own split, which is kept. Use --replace to change it."
        )
        if (tuple(fractions), seed, block, subset) != (_FRACTIONS, _SEED, None, 1.0):
            raise InputError(message)
        log.warning(message)
        return code_counts(store, "split")
    rows = shuffled(split_rows(store, "all"), seed)
    rows = rows[: max(1, round(len(rows) * subset))]
    codes, ground = np.full(len(store), Split.LEFT_OUT, np.uint8), footprints(store, np.sort(rows))
    if block is None:
        codes[rows] = np.repeat(np.arange(3), _counts(len(rows), shares))
        how["leaking"] = _count_leaks(ground, codes[ground.rows])
    else:
        _require_places(store, len(ground.rows), len(rows))
        parts = _deal_blocks(ground.blocks(block), shares, seed)
        how |= {"block": float(block), "buffer": _leave_out_buffer(ground, parts)}
        codes[ground.rows] = parts
    updates.save_split(store, codes, how | {"subset": float(subset)})
    counts = code_counts(store, "split")
    _warn_of_result(store, counts, shares, block)
    return counts


def _checked(fractions: Any, block: Any, subset: Any) -> Floats:
    try:
        shares = np.array(fractions, np.float64)
    except (TypeError, ValueError):
        shares = np.empty(0)
    if (
        shares.shape not in ((2,), (3,))
        or not (shares >= 0).all()
        or abs(shares.sum() - 1) > 0.0011
    ):
        raise InputError(
            "The fractions of train, val and test must be numbers that add up to 1, such as "
            f"0.7,0.2,0.1. These are {fractions}."
        )
    if not (isinstance(subset, Real) and 0 < float(subset) <= 1):
        raise InputError(f"subset is a share of the rows, above 0 and up to 1, not {subset!r}.")
    if block is not None and not (isinstance(block, Real) and 1 <= float(block) < np.inf):
        raise InputError(f"block is a length in metres, of at least 1, not {block!r}.")
    return np.append(shares, [0.0] * (3 - len(shares)))


def _counts(total: int, shares: Floats) -> Ints:
    """Round the shares of a total so that they add up: the largest remainders go up."""
    exact = total * shares / shares.sum()
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def _count_leaks(ground: Footprints, parts: Array) -> int:
    leaking = sum(
        int(ground.touching(parts == part, parts != part).sum()) for part in (Split.VAL, Split.TEST)
    )
    if leaking:
        log.warning(
            "%s of the %s in val and test share ground with a row of another split, so scores on "
            "them will flatter a model. Use --block METRES to keep the splits apart.",
            f"{leaking:,}",
            counted(int((parts != Split.TRAIN).sum()), "row"),
        )
    return leaking


def _require_places(store: Store, placed: int, total: int) -> None:
    if not placed:
        raise InputError(
            f"The rows of {store.path} have no georeference, so they cannot be split by ground "
            "blocks. Leave out --block."
        )
    if placed < total:
        log.warning("Left out, for want of a georeference: %s.", counted(total - placed, "row"))


def _deal_blocks(blocks: Ints, shares: Floats, seed: int) -> Array:
    """Return each row's part. A few uneven blocks are shuffled several times, for the best fit."""
    _, members, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    shares = shares / shares.sum()

    def deal(attempt: int) -> Array:
        order, parts = (
            shuffled(np.arange(len(sizes)), seed, attempt),
            np.empty(len(sizes), np.uint8),
        )
        middles = (np.cumsum(sizes[order]) - sizes[order] / 2) / len(blocks)
        parts[order] = np.searchsorted(np.cumsum(shares)[:2], middles, side="right")
        return parts

    def misfit(parts: Array) -> tuple[int, float]:
        got = np.bincount(parts, sizes, 3) / len(blocks)
        return int(((got == 0) & (shares > 0)).sum()), float(np.abs(got - shares).sum())

    attempts = range(1, 1 + (_TRIES if len(sizes) < _FEW_BLOCKS else 1))
    return min(map(deal, attempts), key=misfit)[members]


def _leave_out_buffer(ground: Footprints, parts: Array) -> int:
    """Of two rows that overlap, the one in the larger part gives way."""
    kept = np.zeros(len(parts), bool)
    for part in np.argsort(np.bincount(parts, minlength=3), kind="stable"):
        parts[ground.touching(parts == part, kept)] = Split.LEFT_OUT
        kept |= parts == part
    return int((~kept).sum())


def _warn_of_result(
    store: Store, counts: dict[str, int], shares: Floats, block: float | None
) -> None:
    got = np.array([counts[name] for name in SPLITS])
    if block is not None and (np.abs(got / got.sum() - shares) > 0.05).any():
        log.warning(
            "The split is %s, far from what was asked. Choose blocks much larger than a chip, yet "
            "small enough to be many.",
            "/".join(f"{share:.0%}" for share in got / got.sum()),
        )
    for name, share in zip(SPLITS, shares, strict=True):
        if share and not counts[name]:
            log.warning("The %s split is empty.", name)
    if any(is_stale(store, entry) for entry in store.attributes["statistics"].values()):
        log.warning("The saved statistics are now stale. Run `chipmill stats` again.")
