"""Keep apart what a model computed on CPUs and on GPUs, since their outputs may differ."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from chipmill.inference.models.runners import Device
from chipmill.progress import ONCE, counted

log = logging.getLogger(__name__)


def parts_of_one_device(parts: Sequence[Path], device: Device) -> list[Path]:
    """Name the parts after this device, or after the other one if that has finished them all."""
    other: Device = "cpu" if device == "cuda" else "cuda"
    own, others = ([x.with_name(f"{name}-{x.name}") for x in parts] for name in (device, other))
    if all(part.exists() for part in own):
        return own
    # A job array's GPUs make the parts, and a machine without a GPU may merge them.
    if all(part.exists() for part in others):
        return others
    if unused := sum(part.exists() for part in others):
        log.warning(
            "This run does not use the %s made with --backend %s, since the model's outputs may "
            "differ there. To resume that work instead, give that backend.",
            counted(unused, "part"),
            other,
            **ONCE,
        )
    return own
