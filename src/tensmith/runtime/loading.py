"""Loads an artifact where its target runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable

if TYPE_CHECKING:
    from tensmith.runtime.gpu.executable import GpuExecutable

Runnable: TypeAlias = "Executable | GpuExecutable"


def load(artifact: Artifact, threads: int | None = None) -> Runnable:
    if not artifact.target.gpu:
        return Executable(artifact, threads)
    from tensmith.runtime.gpu.executable import GpuExecutable  # a process that serves on CPUs starts sooner without

    return GpuExecutable(artifact, threads)
