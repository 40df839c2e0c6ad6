"""Writes files that others may be reading."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensmith.errors import InputError, TensmithError

File = str | os.PathLike[str]


def as_path(file: File) -> Path:
    if not isinstance(file, str | os.PathLike) or "\0" in os.fsdecode(file):
        raise InputError(f"a file is given by its path, not by {file!r:.80}")
    return Path(os.fsdecode(file))


@contextmanager
def replacing(file: File, failure: type[TensmithError] = InputError) -> Iterator[BinaryIO]:
    """The file appears whole or not at all. Whoever has the old one open or mapped keeps its contents."""
    path = Path(os.path.realpath(as_path(file)))
    draft = path.parent / f".{os.urandom(8).hex()}.partial"
    try:
        old = path.stat() if path.exists() else None
        if old and not stat.S_ISREG(old.st_mode):
            raise failure(f"cannot write {file}: it is not a regular file")
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666), "wb") as stream:
            try:
                if old:
                    _give_access_of(old, stream.fileno())
                yield stream
                stream.flush()
                os.fsync(stream.fileno())  # or a crash could leave the new name on an empty file
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise failure(f"cannot write {file}: {error.strerror}") from error


def _give_access_of(old: os.stat_result, descriptor: int) -> None:
    """The mode says who may read only together with the group and the owner, which not every user may set."""
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
