"""Making a store so that a killed job loses nothing and a bad one destroys nothing.

Work goes into `OUT.partial` beside the output, which is renamed into place when it is whole.
"""

from __future__ import annotations

import json
import logging
import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from chipmill.errors import ChipmillError, InputError, WorkError, bullets
from chipmill.model.fingerprint import fingerprint
from chipmill.model.schema import Schema
from chipmill.store.reading import Store, is_store, work_folder
from chipmill.store.staging import Contents, Staging
from chipmill.store.writing import discard, disk_errors, new_folder, sync, unique, write_json

log = logging.getLogger(__name__)

T = TypeVar("T")

_JOB = "job.json"


class Build:
    """One attempt at one output. Making it changes nothing, and refuses what would do harm.

    `kind`, `recipe` (settings) and `inputs` (fingerprints, by what they are of) identify the job.
    An output or unfinished work from another job is refused unless `overwrite` is set.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        *,
        kind: str,
        recipe: Mapping[str, Any],
        inputs: Mapping[str, str],
        overwrite: bool = False,
    ) -> None:
        if "://" in str(out):
            raise InputError("A store is memory-mapped, so the output must be a path, not a URL.")
        self.out = Path(out).expanduser().resolve()
        self._check_place()
        self.work = work_folder(self.out)
        self.scratch = self.work / "tmp"
        self._identity = json.loads(json.dumps({"kind": kind, "recipe": recipe, "inputs": inputs}))
        self._overwrite = overwrite
        self._first_seen = self._published_id()
        # The whole store that this same job wrote earlier, whose rows may be reused.
        self.previous: Store | None = None
        if not overwrite:
            if is_store(self.out):
                self.previous = Store(self.out)
                self._refuse_if_other(self.previous.attributes, f"{self.out} was made by")
            elif (job := self._unfinished_job()) is not None:
                self._refuse_if_other(job, f"{self.work} holds the unfinished work of")

    def _check_place(self) -> None:
        out = self.out
        if out.exists() and not is_store(out) and (not out.is_dir() or any(out.iterdir())):
            raise InputError(
                f"{out} exists and is not a chipmill store, so it is never replaced. "
                "Choose another output."
            )
        if os.path.ismount(out) or out == Path.cwd():
            raise InputError(f"{out} cannot be renamed. Write to a new folder inside it.")
        parent = next(folder for folder in out.parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write {out}: {parent} is not a folder that you may write in.")
        work = work_folder(out)
        if work.exists() and not (work / _JOB).is_file():
            raise InputError(f"{work} is in the way of the work for {out}. Move it elsewhere.")

    def _unfinished_job(self) -> dict[str, Any] | None:
        try:
            return json.loads((self.work / _JOB).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            return {}

    def _refuse_if_other(self, other: Mapping[str, Any], lead: str) -> None:
        if differences := _differences(other, self._identity):
            raise InputError(
                f"{lead} another job:\n{bullets(differences)}\n"
                "Choose another output, or pass --overwrite to replace it."
            )

    def _published_id(self) -> str | None:
        try:
            return Store(self.out).run.get("id")
        except ChipmillError:
            return None

    def run(self, work: Callable[[], T]) -> T | Store:
        """Call `work` with the work folder in place, and return what it returns.

        If it fails because another driver finished the same job, return that driver's store.
        """
        try:
            with disk_errors(self.out):
                self._begin()
                return work()
        except WorkError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                time.sleep(1)  # the other driver may be between its last two renames
            if self._published_id() in (None, self._first_seen):
                raise
            store = Store(self.out)
            if _differences(store.attributes, self._identity):
                raise
            log.info("Another run of the same job finished %s first.", self.out)
            return store

    def _begin(self) -> None:
        self.out.parent.mkdir(parents=True, exist_ok=True)
        if self._overwrite and self._unfinished_job() not in (None, self._identity):
            discard(self.work)
        if not self.work.exists():
            with new_folder(self.work, self.out.parent) as folder:
                write_json(folder / _JOB, self._identity)
                (folder / self.scratch.name).mkdir()
        # Two drivers may have raced to make the folder.
        if (job := self._unfinished_job()) is not None:
            self._refuse_if_other(job, f"{self.work} holds the unfinished work of")

    def work_bytes(self) -> int:
        """Return the size of the finished work that an earlier attempt left."""
        total = 0
        for folder, _, names in os.walk(self.work):
            if not Path(folder).is_relative_to(self.scratch):
                with suppress(OSError):
                    total += sum(Path(folder, name).stat().st_size for name in names)
        return total

    def stage(self, schema: Schema, key: str) -> Staging:
        """Begin or resume the shards. `key` must change whenever their bytes might."""
        folder = self.work / f"shards-{fingerprint(self._identity, asdict(schema), key)}"
        staging = Staging(folder=folder, scratch=self.scratch, schema=schema)
        folder.mkdir(exist_ok=True)
        staging.store.mkdir(exist_ok=True)
        return staging

    def publish(self, staging: Staging, contents: Contents) -> Store:
        """Finish the store, put it in place, and only then delete the work."""
        run = {"id": uuid.uuid4().hex, "chipmill_version": version("chipmill"), **contents.run}
        staging.complete(self._identity, replace(contents, run=run))
        # Of two drivers, only the one whose rename succeeds goes on to touch the output.
        claimed = staging.store.rename(unique(self.scratch))
        Store(claimed)
        if is_store(self.out):
            self.out.rename(unique(self.scratch))
        with suppress(FileNotFoundError):
            self.out.rmdir()
        claimed.rename(self.out)
        sync(self.out.parent)
        self.tidy()
        return Store(self.out)

    def tidy(self) -> None:
        """Delete this job's work folder, once its store is whole."""
        if self._unfinished_job() in (None, self._identity):
            with suppress(OSError):
                discard(self.work)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    if old.get("kind") != new["kind"]:
        return [f"its kind is {old.get('kind')}, not {new['kind']}"]
    before, after = old["recipe"], new["recipe"]
    return [
        f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(after.get(key))}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ] + [
        f"the {key} differ"
        for key in {**old["inputs"], **new["inputs"]}
        if old["inputs"].get(key) != new["inputs"].get(key)
    ]
