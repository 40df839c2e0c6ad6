"""Runs exported models through the example C program, natively or under qemu."""

import ast
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tensmith.dtypes import as_dtype

EXAMPLES = Path(__file__).parents[2] / "examples/c"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def compiler_for(architecture):
    return tool("cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc")


def exported(model, folder, name="net"):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CC", raising=False)
        compiler_for(model.target.architecture)
        return model.export(folder, name=name)


class Program:
    """`cpu` is qemu's name for the processor to emulate."""

    def __init__(self, model, folder, cpu=None):
        self.model, self.folder, self.cpu = model, folder, cpu
        self.files = exported(model, folder)
        linking = ["-L.", "-lnet", f"-Wl,-rpath,{folder}", "-o", "run_model"]
        command = [compiler_for(model.target.architecture), "-std=c99", *STRICT, "-I.", EXAMPLES / "run_model.c"]
        subprocess.run([*command, *linking], cwd=folder, check=True)

    def start(self, feeds, threads=2, cpu=None):
        architecture, arguments = self.model.target.architecture, []
        for number, spec in enumerate(self.model.inputs):
            feeds[spec.name].tofile(self.folder / f"input-{number}.bin")
            arguments += ["x".join(map(str, feeds[spec.name].shape)), f"input-{number}.bin"]
        cpu = cpu or self.cpu
        emulator = [tool(f"qemu-{architecture}"), "-cpu", cpu] if cpu else []
        libraries = ["-L", f"/usr/{architecture}-linux-gnu"] if architecture != platform.machine() else []
        command = [*emulator, *libraries, "./run_model", self.files.weights, str(threads), *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def run(self, feeds, threads=2, cpu=None):
        done = self.start(feeds, threads, cpu)
        assert done.returncode == 0, done.stderr
        return [
            np.fromfile(self.folder / file, as_dtype(dtype).numpy).reshape(ast.literal_eval(shape))
            for file, dtype, shape in re.findall(r"^(output-\d+\.bin) (\w+) (\[.*?\])", done.stdout, re.MULTILINE)
        ]
