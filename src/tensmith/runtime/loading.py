"""Loads an artifact where its target runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from tensmith.limits import MIB, explaining_limits, require_room
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable

if TYPE_CHECKING:
    from tensmith.runtime.gpu.executable import GpuExecutable

Runnable: TypeAlias = "Executable | GpuExecutable"

_LINKER_BYTES, _LINKER_GROWTH = 8 * MIB, 8  # what linking may take: at least, and for each byte of object code


@explaining_limits("load the model's code")
def load(artifact: Artifact, threads: int | None = None) -> Runnable:
    require_room(_LINKER_BYTES + _LINKER_GROWTH * sum(map(len, artifact.objects)))
    if not artifact.target.gpu:
        return Executable(artifact, threads)
    from tensmith.runtime.gpu.executable import GpuExecutable  # a process that serves on CPUs starts sooner without

    return GpuExecutable(artifact, threads)
