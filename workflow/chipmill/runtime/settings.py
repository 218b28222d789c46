"""Where tasks run. None of it changes the output."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class ClusterSettings(BaseModel):
    """The `cluster` section of a config."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    backend: Literal["auto", "cpu", "cuda"] = Field("auto", description="What runs the kernels.")
    workers: int | None = Field(None, ge=1, description="Worker processes.")
    scheduler: str | None = Field(None, description="A running scheduler's address or file.")
