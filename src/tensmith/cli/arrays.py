"""Inputs from, and outputs to, .npy and .npz files. Nothing is ever pickled or unpickled."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, NamedTuple

import numpy as np

from tensmith.dtypes import Array, bfloat16
from tensmith.errors import InputError
from tensmith.runtime.artifact import TensorSpec
from tensmith.runtime.files import replacing
from tensmith.runtime.reading import FileVersion


class InputFile(NamedTuple):
    path: Path
    content: Array | dict[str, Array]  # bare if nothing says which input it is


def read_files(arguments: Sequence[str]) -> list[InputFile]:
    """Each argument is `FILE` or `NAME=FILE`."""
    files = []
    for argument in arguments:
        name, equals, rest = argument.partition("=")
        if not equals or os.path.lexists(argument):
            files.append(InputFile(Path(argument), _read(Path(argument))))
        elif isinstance(content := _read(Path(rest)), dict):
            raise InputError(f"{rest} names its own arrays: give it without '{name}='")
        else:
            files.append(InputFile(Path(rest), {name: content}))
    return files


def feeds_from(files: Sequence[InputFile], inputs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Each bare array goes to the next input that has none."""
    feeds, bare = dict[str, Array](), []
    for _, content in files:
        if not isinstance(content, dict):
            bare.append(content)
        elif repeated := sorted(content.keys() & feeds.keys()):
            raise InputError(f"input {repeated[0]!r} was given twice")
        else:
            feeds |= content
    names = [spec.name for spec in inputs]
    free = [name for name in names if name not in feeds]
    if len(bare) > len(free):
        raise InputError(f"there are more input files than inputs. The model's inputs are: {', '.join(names)}.")
    feeds |= dict(zip(free, bare, strict=False))
    for name in (spec.name for spec in inputs if spec.dtype == bfloat16 and spec.name in feeds):
        if np.asarray(feeds[name]).dtype == np.float32:  # the format has no bfloat16
            feeds[name] = feeds[name].astype(bfloat16.numpy)
    return feeds


def _read(path: Path) -> Array | dict[str, Array]:
    with FileVersion(path, InputError).open() as file:
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # NumPy passes on whatever zipfile, zlib and tokenize raise
            raise InputError(f"{path} is not an intact .npy or .npz file of numbers") from error


def check_destination(path: Path, outputs: int, sources: Sequence[Path]) -> None:
    """Refuses a file that could not or should not be written."""
    if path.suffix not in (".npy", ".npz"):
        raise InputError(f"the output file must end in .npy or .npz, which {path} does not")
    if path.suffix == ".npy" and outputs != 1:
        raise InputError(f"a .npy file holds one array, but the model has {outputs} outputs: write a .npz file")
    try:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
            raise InputError(f"{path} is also read by this command: write the outputs to another file")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    with replacing(path) as file:
        if path.suffix == ".npy":
            _write(file, *outputs.values())
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take some names for its own options
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        _write(member, array)


def _write(file: IO[bytes], array: Array) -> None:
    """The format has no bfloat16; float32 holds every one exactly."""
    array = array.astype(np.float32) if array.dtype.name == bfloat16.name else array
    writer = SimpleNamespace(write=file.write)  # NumPy writes a real file through C, and ignores a failure to flush
    np.save(writer, array, allow_pickle=False)
