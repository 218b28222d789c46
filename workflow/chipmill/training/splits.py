"""Dividing a store's rows into train, val and test."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from chipmill.errors import InputError, wrong_kind
from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.schema import Split
from chipmill.progress import counted
from chipmill.store import updates
from chipmill.store.locations import Url
from chipmill.store.reading import Store
from chipmill.store.rows import code_counts
from chipmill.store.status import SPLITS, with_pixels
from chipmill.training import dealing
from chipmill.training.dealing import FREE, Ties
from chipmill.training.draws import shuffled, whole_number
from chipmill.training.ground import Footprints, footprints
from chipmill.training.labels import read_classes
from chipmill.training.matching import same_rows
from chipmill.training.selection import StoreLike, opened, refreshed, split_rows
from chipmill.training.statistics import is_stale

log = logging.getLogger(__name__)

How = dict[str, Any]  # a split's rule, as the store records it


class _Seed(int):
    """Python has one 42, and the default must be told from the user's."""


_FRACTIONS, _SEED, _SUBSET = (0.6, 0.2, 0.2), _Seed(42), 1.0
_USUAL: How = {"fractions": list(_FRACTIONS), "seed": int(_SEED), "subset": _SUBSET}
_WORDS = {
    Split.TRAIN: ("train", "training"),
    Split.VAL: ("val", "valid", "validation", "dev"),
    Split.TEST: ("test", "testing", "holdout"),
    Split.LEFT_OUT: ("left_out", "left out", "none", "na", "n/a", "nan", "null"),
}
_MOST_STRATA = 1000


def split(
    store: StoreLike,
    fractions: Sequence[float] = _FRACTIONS,
    *,
    seed: int = _SEED,
    block: float | None = None,
    subset: float = _SUBSET,
    replace: bool = False,
    like: StoreLike | None = None,
    group: str | None = None,
    stratify: str | None = None,
    column: str | None = None,
) -> dict[str, int]:
    """Save a split of the rows that have pixels, and return how many rows each part got.

    Args:
        fractions: Those of train, val and test.
        block: Split by squares of so many metres, and leave out rows that would put ground in two
            parts.
        subset: Use only this share of the rows.
        replace: Replace a split that came with the dataset.
        like: An older store. Its rows keep their parts, and new ones join by its rule.
        group: Keep rows together that have one value in this column.
        stratify: Divide each class of this column by the fractions.
        column: Take each row's part from this column.
    """
    # Beside another store's rule, even a usual value is a wish.
    unsaid = fractions is _FRACTIONS, seed is _SEED, subset is _SUBSET
    said = {key for key, default in zip(_USUAL, unsaid, strict=True) if not default}
    shares, seed = _checked(fractions, block, subset), int(whole_number("seed", seed, 0))
    for name, given in ("group", group), ("stratify", stratify), ("column", column):
        if not isinstance(given, str | None):
            raise wrong_kind(name, "the name of a column", given)
    if not isinstance(like, Store | str | os.PathLike | Url | None):
        raise wrong_kind("like", "a chipmill store, or its path or URL", like)
    asked: How = {"fractions": shares.tolist(), "seed": seed, "subset": float(subset)}
    asked |= {"block": block and float(block), "group": group, "stratify": stratify}
    asked = {k: v for k, v in (asked | {"column": column}).items() if v != _USUAL.get(k)}
    if column is not None and (like is not None or asked.keys() - {"column", "block"}):
        raise InputError("--column gives each row's part, so only --block goes with it.")
    store = refreshed(store)
    updates.require_writable(store)
    if _rule_of(store).get("method") == "dataset" and not replace:
        message = (
            f"{store.path} came with its own split, which is kept. Use --replace to change it."
        )
        if asked or like is not None:
            raise InputError(message)
        log.warning(message)
        return code_counts(store, "split")
    split_rows(store, "all")
    codes, how = np.full(len(store), FREE, np.uint8), _USUAL | asked
    if like is not None:
        codes, rule = _inherited(store, opened(like))
        how = _USUAL | rule | {key: _USUAL[key] for key in said} | asked
        for key in {"group", "stratify"} & rule.keys() - asked.keys():
            if rule[key] not in (*store.columns, *store.table_columns, *store.rows):
                raise InputError(
                    f"--like: that split was made with --{key} {rule[key]}, and {store.path} has "
                    f"no such column. Add it to the table, or name another with --{key}."
                )
    how = _deal(store, codes, how)
    updates.save_split(store, codes, how)
    counts = code_counts(store, "split")
    if like is not None and "group" in how:
        _warn_of_parted(store, codes, how["group"])
    _warn_of_result(store, counts, how)
    return counts


def extend_split(store: Store, old: Store) -> None:
    """Have the rows that were appended to `old` join its split."""
    codes = np.full(len(store), FREE, np.uint8)
    codes[: len(old)] = old["split"][:]
    how = _deal(store, codes, _rule_of(old), firm=np.arange(len(store)) < len(old))
    updates.save_split(store, codes, how)
    counts = np.bincount(codes[len(old) :], minlength=256)
    parts = (f"{counts[part]:,} {part.name.lower().replace('_', ' ')}" for part in Split)
    log.info("The new rows join the split: %s.", ", ".join(parts))


def _rule_of(store: Store) -> How:
    return store.attributes["splits"].get(store.split_id, {})


def _inherited(store: Store, old: Store) -> tuple[Array, How]:
    if "split" not in old:
        raise InputError(f"--like: {old.path} has no split. Run `chipmill split` on it first.")
    before, places = np.where(with_pixels(old), old["split"][:], FREE), same_rows(store, old)
    codes = np.where(places >= 0, before[places], FREE).astype(np.uint8)
    if not (kept := int((codes[with_pixels(store)] != FREE).sum())):
        raise InputError(
            f"--like: no row of {store.path} is in {old.path}, by its place or its columns."
        )
    log.info("As in %s: %s.", old.path, counted(kept, "row"))
    rule = _rule_of(old)
    if "fractions" not in rule or ("column" in rule and rule["column"] not in store.table_columns):
        counts = np.bincount(before, minlength=3)[:3]
        rule = {key: value for key, value in rule.items() if key == "block"}
        rule["fractions"] = (counts / max(1, counts.sum())).tolist()
    return codes, rule


def _deal(store: Store, codes: Array, how: How, firm: Bools | None = None) -> How:
    """Fill in the free codes, and return the record of the split. `firm` rows never change."""
    how = {key: value for key, value in how.items() if key not in ("leaking", "buffer", "method")}
    method = next((key for key in ("column", "block", "group") if key in how), "random")
    codes[~with_pixels(store)] = Split.LEFT_OUT
    settled, buffer = codes < FREE, 0
    if "column" in how:
        codes[codes == FREE] = _from_column(store, how["column"])[codes == FREE]
    rows = shuffled(np.flatnonzero(codes == FREE), how["seed"])
    kept = max(not settled.any(), round(len(rows) * how["subset"]))
    codes[rows[kept:]], rows = Split.LEFT_OUT, rows[:kept]
    ground = footprints(store, np.flatnonzero(codes <= FREE))
    if "block" in how:
        _leave_out_unplaced(store, codes, ground, settled)
    shares = np.array(how["fractions"])
    if settled.any() or "group" in how or "stratify" in how:
        ties = _ties(store, ground, how, appended=firm is not None)
        dealing.deal_free(codes, ties, ground, shares, how["seed"])
    elif method == "block":
        codes[ground.rows] = dealing.deal_blocks(ground.blocks(how["block"]), shares, how["seed"])
    else:
        codes[rows] = dealing.deal_rows(len(rows), shares)
    if settled.any() and (method != "column" or "block" in how):
        buffer = dealing.part_ground(ground, codes, settled)
    if "block" not in how:
        found = {"leaking": _count_leaks(ground, codes[ground.rows])}
    else:
        found = {"buffer": buffer + dealing.part_ground(ground, codes, firm)}
    return {"method": method, **how, **found}


def _ties(store: Store, ground: Footprints, how: How, *, appended: bool) -> Ties:
    groups = units = rows = np.arange(len(store))
    if "group" in how:
        ids = read_classes(store, how["group"], "--group").values
        _, first, members = np.unique(
            np.where(ids < 0, -1 - rows, ids), return_index=True, return_inverse=True
        )
        groups = units = first[members]
    if "block" in how:
        # A group goes with the block of its first row, or far-flung groups would join all blocks.
        order = np.argsort(ground.rows)
        blocks = np.unique(ground.blocks(how["block"])[order], return_inverse=True)[1]
        placed, first = np.unique(groups[ground.rows[order]], return_index=True)
        of_group = np.full(len(store), blocks.max(initial=0) + 1)
        of_group[placed] = blocks[first]
        units = of_group[groups]
    strata = _strata(store, how["stratify"], appended) if "stratify" in how else np.zeros_like(rows)
    return Ties(groups=groups, units=units, strata=strata)


def _strata(store: Store, name: str, appended: bool) -> Ints:
    label = read_classes(store, name, "--stratify")
    ids, count = label.values, len(label.classes or ())
    if label.measured or (label.numeric and count > _MOST_STRATA):
        numbers = np.array(label.classes, float)[ids]
        edges = np.quantile(numbers[ids >= 0], np.arange(1, 10) / 10)
        return np.where(ids < 0, 0, 1 + np.searchsorted(edges, numbers))
    if count > 10 and 2 * count > len(store) and not appended:
        raise InputError(
            f"--stratify: {name} has {count:,} values in {len(store):,} rows, which are too many "
            "to be classes. To keep rows with one value together, use --group."
        )
    return ids + 1


def _from_column(store: Store, name: str) -> Array:
    if name == "split" and name not in store.table_columns:
        raise InputError(f"--column: the table of {store.path} has no column 'split'.")
    label = read_classes(store, name, "--column")
    parts = {word: code for code, words in _WORDS.items() for word in words}
    codes = [parts.get(word.casefold(), FREE) for word in label.classes or ()]
    found = np.array([*codes, Split.LEFT_OUT], np.uint8)[label.values]
    if len(odd := np.flatnonzero((found == FREE) & with_pixels(store))):
        raise InputError(
            f"--column: {name} is {(label.classes or [])[label.values[odd[0]]]!r} at SEQ {odd[0]}. "
            "Each cell must be train, val, test or empty. For folds or sites, use --group."
        )
    if not (found[with_pixels(store)] < FREE).any():
        raise InputError(f"--column: {name} names no split for any row with pixels.")
    return found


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


def _count_leaks(ground: Footprints, parts: Array) -> int:
    leaking = sum(
        int(ground.touching(parts == part, (parts != part) & (parts < FREE)).sum())
        for part in (Split.VAL, Split.TEST)
    )
    if leaking:
        log.warning(
            "%s of the %s in val and test share ground with a row of another split, so scores on "
            "them will flatter a model. Use --block METRES to keep the splits apart.",
            f"{leaking:,}",
            counted(int(np.isin(parts, (Split.VAL, Split.TEST)).sum()), "row"),
        )
    return leaking


def _leave_out_unplaced(store: Store, codes: Array, ground: Footprints, settled: Bools) -> None:
    if not len(ground.rows):
        raise InputError(
            f"The rows of {store.path} have no georeference, so they cannot be split by ground "
            "blocks. Leave out --block."
        )
    unplaced = (codes <= FREE) & ~settled
    unplaced[ground.rows] = False
    if unplaced.any():
        codes[unplaced] = Split.LEFT_OUT
        log.warning("Left out, for want of a georeference: %s.", counted(unplaced.sum(), "row"))


def _warn_of_parted(store: Store, codes: Array, name: str) -> None:
    ids = read_classes(store, name, "--group").values
    pairs = np.unique((ids * 3 + codes)[(ids >= 0) & (codes < FREE)])
    if parted := int((np.bincount(pairs // 3) > 1).sum()):
        log.warning(
            "Rows keep the parts that --like gave them, which leaves %s of %s in several splits. "
            "Without --like, groups stay whole.",
            *(counted(parted, "group"), name),
        )


def _warn_of_result(store: Store, counts: dict[str, int], how: How) -> None:
    got, method = np.array([counts[name] for name in SPLITS]), how["method"]
    shares = got / max(1, got.sum()) if method == "column" else np.array(how["fractions"])
    if method != "random" and (np.abs(got / max(1, got.sum()) - shares) > 0.05).any():
        log.warning(
            "The split is %s, far from what was asked. %s",
            "/".join(f"{share:.0%}" for share in got / max(1, got.sum())),
            "Choose blocks much larger than a chip, yet small enough to be many."
            if method == "block"
            else "There are too few groups, or some are too large.",
        )
    for name, share in zip(SPLITS, shares, strict=True):
        if share and not counts[name]:
            log.warning("The %s split is empty.", name)
    if any(is_stale(store, entry) for entry in store.attributes["statistics"].values()):
        log.warning("The saved statistics are now stale. Run `chipmill stats` again.")
