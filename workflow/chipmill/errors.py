"""The errors that chipmill raises on purpose."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_MOST_SHOWN = 20
_SHORTAGES = (
    *("Cannot allocate memory", "can't start new thread", "Failed to launch worker thread"),
    *("failed to map segment", "bad_alloc", "MemoryError"),
)


class ChipmillError(Exception):
    """An expected failure, whose message says where, what, and what to do next."""

    exit_code = 1


class InputError(ChipmillError, ValueError):
    """Bad input or usage. Nothing was changed."""

    exit_code = 2

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return f"{len(self.problems)} problems:\n{bullets(self.problems)}"


class WorkError(ChipmillError):
    """The work failed or is incomplete. A rerun resumes it."""


class ReadError(WorkError):
    """A source file is damaged or cannot be reached."""


class Shortage(WorkError):
    """Memory has run out."""


def bullets(lines: Sequence[str]) -> str:
    """List the first lines for a message, and count the rest."""
    shown = [f"  - {line}" for line in lines[:_MOST_SHOWN]]
    if len(lines) > _MOST_SHOWN:
        shown.append(f"  … and {len(lines) - _MOST_SHOWN:,} more")
    return "\n".join(shown)


def require(module: str, extra: str) -> Any:
    """Import an optional module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which could not be imported ({error}). In chipmill's "
            f'checkout, run: pip install ".[{extra}]"'
        ) from error


def wrong_kind(name: str, wanted: str, value: Any) -> InputError:
    kind = "None" if value is None else f"the type {type(value).__name__}"
    return InputError(f"{name} must be {wanted}, but is {'of ' * (value is not None)}{kind}.")


def path_of(value: Any, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise wrong_kind(name, "a path", value)
    return Path(value).expanduser()


def is_shortage(error: BaseException | None) -> bool:
    """Tell whether an error, or its cause, is one of the ways in which memory runs out."""
    while error is not None:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _SHORTAGES):
            return True
        error = error.__cause__
    return False


def shortage(detail: object = "") -> Shortage:
    return Shortage(
        f"There is not enough memory{f' ({detail})' * bool(str(detail))}. Allow 1 GB for the run "
        "and 1 GB for each worker; see `ulimit -a` and the batch job's limit, or lower "
        "--workers. Finished work is kept."
    )
