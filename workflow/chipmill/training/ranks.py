"""Which of several training processes this is."""

from __future__ import annotations

import os
import sys

from chipmill.errors import InputError

# Those of torchrun, Open MPI, Intel MPI and srun. Slurm's count for a whole job is no such sign.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Unsaid(int):
    """A default, which can be told from the same number given on purpose."""


def found_ranks() -> tuple[int, int]:
    """Return the rank and the world size that PyTorch or a launcher states, or 0 and 1."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    for names in _VARIABLES:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
        if size not in ("", "1"):
            raise InputError(
                f"{names[1]} is {size!r} and {names[0]} is {rank!r}, which names no rank among "
                "them. Give the loader rank= and world_size=."
            )
    return 0, 1
