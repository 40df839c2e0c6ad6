"""The package's logger, and the wording that messages share."""

import logging
from collections.abc import Sequence

logger = logging.getLogger("tensmith")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def first_few(items: Sequence[object], most: int = 3) -> str:
    more = f"; and {len(items) - most} more" if len(items) > most else ""
    return "; ".join(map(str, items[:most])) + more
