"""Choosing each chip's scene: most data, then least cloud, then the newest, then the first id."""

from __future__ import annotations

import logging
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from chipmill.chips.cut.pieces import Chips
from chipmill.chips.cut.task import Receipt, score_chips
from chipmill.chips.parts import Shelf, raster_key
from chipmill.chips.plan.covers import Cover, Plan
from chipmill.errors import WorkError
from chipmill.model.arrays import Bools, Ints
from chipmill.model.fingerprint import fingerprint
from chipmill.model.frames import Frames
from chipmill.model.picks import Picks
from chipmill.model.schema import Choice
from chipmill.progress import counted
from chipmill.runtime.session import Runtime
from chipmill.runtime.worker import Task

log = logging.getLogger(__name__)

# A claim is one number that sorts as the rule does. These are where its terms begin.
_DATA_BIT, _CLOUD_BIT = 40, 17
_MOST = 2**23 - 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Chosen:
    picks: Picks
    frames: Frames
    errors: dict[int, str]  # scenes that could not be scored, and so might have won more


def choose(plan: Plan, shelf: Shelf, start: Callable[[int], Runtime], share: float = 0) -> Chosen:
    """Only under points that have several scenes is anything read: SCL, or else the bands.

    `start` gives a runtime for so many tasks. Drivers with one shelf divide the work by each
    beginning at another `share` of the way through it.
    """
    scene_of, reason = _uncontested(plan)
    contested = plan.candidates > 1
    if not contested.any():
        return _settled(plan, scene_of, reason, {})
    contest = _Contest(plan, contested, shelf)
    contest.warn_of_undated()
    errors = contest.score(start, share)
    best, second = np.full((2, len(scene_of)), -1, np.int64)
    for number, points, claims in contest.claims(errors):
        leading = best[points]
        scene_of[points[claims > leading]] = number
        second[points] = np.maximum(second[points], np.minimum(claims, leading))
        best[points] = np.maximum(claims, leading)
    reason[contested] = contest.reasons(best[contested], second[contested])
    return _settled(plan, scene_of, reason, errors)


def choose_as_before(plan: Plan, scenes: Ints, reasons: Ints) -> Chosen:
    """Settle contests as they were settled for each SEQ before, without reading any SCL."""
    scene_of, reason = _uncontested(plan)
    contested = plan.candidates > 1
    seq = plan.samples.seq[contested]
    scene_of[contested], reason[contested] = scenes[seq], reasons[seq]
    return _settled(plan, scene_of, reason, {})


def _uncontested(plan: Plan) -> tuple[Ints, Ints]:
    """Return each table row's scene and reason, which hold where it has no other scene."""
    scene_of = np.full(len(plan.candidates), -1, np.int32)
    reason = np.where(plan.candidates > 0, np.uint8(Choice.ONLY_SCENE), np.uint8(Choice.NONE))
    if plan.samples.tile is not None:
        reason[(plan.samples.tile >= 0) & (plan.candidates > 0)] = Choice.TILE_COLUMN
    for number, cover in enumerate(plan.covers):
        scene_of[cover.points] = number
    return scene_of, reason


def _settled(plan: Plan, scene_of: Ints, reason: Ints, errors: dict[int, str]) -> Chosen:
    """A row's frame is on the grid of its best scene."""
    frames, seqs, reasons = Frames.blank(plan.schema.rows), [], []
    for number, (scene, cover) in enumerate(zip(plan.scenes, plan.covers, strict=True)):
        cover = cover.only(scene_of[cover.points] == number)
        seqs.append(plan.samples.seq[cover.points].astype(np.int32))
        reasons.append(reason[cover.points])
        if scene.grid is not None:
            frames.lay(seqs[-1], scene.epsg, scene.grid, cover.rows, cover.cols)
    return Chosen(picks=Picks.firsts(seqs, reasons), frames=frames, errors=errors)


class _Contest:
    def __init__(self, plan: Plan, contested: Bools, shelf: Shelf) -> None:
        self._plan, self._contested, self._shelf = plan, contested, shelf
        self._numbers = [n for n, cover in enumerate(plan.covers) if contested[cover.points].any()]
        times = np.array([s.acquired.timestamp() if s.acquired else -np.inf for s in plan.scenes])
        # Scenes are sorted by id, so among equal times the first gets the highest rank.
        by_rank = np.lexsort((-np.arange(len(times)), times))
        self._rank, self._time_of_rank = np.argsort(by_rank), times[by_rank]

    def _entry(self, number: int) -> tuple[Cover, Chips]:
        cover, recipe = self._plan.covers[number], self._plan.recipe
        cover = cover.only(self._contested[cover.points])
        grid = self._plan.scenes[number].whole_grid
        return cover, Chips(grid=grid, rows=cover.rows, cols=cover.cols, size=recipe.size)

    def warn_of_undated(self) -> None:
        scenes = [self._plan.scenes[number] for number in self._numbers]
        if undated := [scene.id for scene in scenes if scene.acquired is None]:
            log.warning(
                "Some points have a choice of scenes, of which %s no date (%s%s). Where data and "
                "cloud tie, those count as the oldest, and then the first name wins. Put a date "
                "such as 2023-06-14 in their names.",
                counted(len(undated), "scene") + (" has" if len(undated) == 1 else " have"),
                *(", ".join(undated[:3]), ", …" * (len(undated) > 3)),
            )

    def _file(self, number: int, chips: Chips) -> Path:
        scene = self._plan.scenes[number]
        read = raster_key(scene.scl) if scene.scl else list(map(raster_key, scene.rasters))
        key = fingerprint(read, asdict(chips.grid), chips.size, chips.rows, chips.cols)
        return self._shelf.folder / f"scores-{key}.npz"

    def score(self, start: Callable[[int], Runtime], share: float) -> dict[int, str]:
        scenes = self._plan.scenes
        files = {n: self._file(n, self._entry(n)[1]) for n in self._numbers}
        errors = {
            n: " ".join(scenes[n].unreadable)
            for n in files
            if scenes[n].unreadable and not scenes[n].scl
        }
        todo = [n for n, file in files.items() if n not in errors and not file.exists()]
        if todo:
            tasks: Iterator[Task[Receipt]] = (
                Task(
                    "choose",
                    scenes[n].id,
                    score_chips,
                    (n, scenes[n], self._entry(n)[1], files[n], self._shelf),
                )
                for n in np.roll(todo, -int(share * len(todo))).tolist()
            )
            for receipt in start(len(scenes)).run("Choosing scenes", tasks, total=len(todo)):
                if receipt.error:
                    errors[receipt.number] = receipt.error
        return errors

    def claims(self, errors: dict[int, str]) -> Iterator[tuple[int, Ints, Ints]]:
        for number in self._numbers:
            cover, chips = self._entry(number)
            claims = np.full(len(cover.points), self._rank[number], np.int64)
            if number not in errors:
                data, cloud = self._counts(number, chips)
                claims |= data.astype(np.int64) << _DATA_BIT
                claims |= (_MOST - cloud.astype(np.int64)) << _CLOUD_BIT
            yield number, cover.points, claims

    def _counts(self, number: int, chips: Chips) -> tuple[Ints, Ints]:
        file = self._file(number, chips)
        try:
            with np.load(file) as saved:
                return saved["data"], saved["cloud"]
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
            file.unlink(missing_ok=True)
            raise WorkError(f"{file} was damaged and has been removed. Run again.") from error

    def reasons(self, best: Ints, second: Ints) -> Ints:
        times = [self._time_of_rank[claims & (2**_CLOUD_BIT - 1)] for claims in (best, second)]
        differing = best ^ second
        return np.select(
            [differing >> _DATA_BIT > 0, differing >> _CLOUD_BIT > 0, times[0] != times[1]],
            [Choice.MOST_DATA, Choice.LEAST_CLOUD, Choice.NEWEST],
            Choice.FIRST_ID,
        )
