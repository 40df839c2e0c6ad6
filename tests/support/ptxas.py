"""NVIDIA's assembler, which needs no GPU."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest


def assemble(artifact, arch, folder, optimize=True):
    """What ptxas says of each kernel."""
    if not shutil.which("ptxas"):
        pytest.skip("ptxas is not installed")

    def one(number):
        (source := folder / f"{number}.ptx").write_bytes(artifact.objects[number])
        command = ["ptxas", "-v", f"-O{3 * optimize}", f"-arch={arch}", source, "-o", source.with_suffix(".cubin")]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(one, range(1, len(artifact.objects))))
