"""Which version of the package's source this process runs. `tensmith` imports it first, to note the time."""

import os
import time

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
_IMPORTED_NS = time.time_ns()
_IMPORTED_FOLDER = os.path.isdir(_FOLDER) and os.stat(_FOLDER)  # noqa: PTH112, PTH116
_CLOCK_LAG_NS = 20_000_000  # files get their times from a coarser clock


def source_digest() -> bytes | None:
    """A hash of all the source. None if there is none, or if it may have changed since this process read any of it."""
    from pathlib import Path

    import xxhash

    digest, paths = xxhash.xxh3_128(), sorted(Path(_FOLDER).rglob("*.py"))
    try:
        for path in paths:
            digest.update(path.name.encode() + b"\0" + path.read_bytes() + b"\0")
            if path.stat().st_ctime_ns > _IMPORTED_NS - _CLOCK_LAG_NS:
                return None
        # A link that is turned to another release, or a folder that is moved into place, changes no file's times.
        is_same = _IMPORTED_FOLDER and os.path.samestat(_IMPORTED_FOLDER, Path(_FOLDER).stat())
    except OSError:
        return None
    return digest.digest() if paths and is_same else None
