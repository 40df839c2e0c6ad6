"""The options in a description such as `llvm -mcpu=haswell -num-cores 4`."""

import difflib
import re
from collections.abc import Iterable, Sequence

from tensmith.errors import TargetError

_OPTION = re.compile(
    r"""\s*(?:--?|(?=[\w-]+=))(\w[\w-]*)(?:=|\s+(?!-))(['"]?)([^\s'"]+)\2(?!\S)"""
)  # -a=b, -a b or a=b
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20}


def near_matches(word: str, known: Iterable[str]) -> str:
    """A sentence to end a refusal with, if anything is near."""
    near = difflib.get_close_matches(word.lower(), list(known))
    return f" Did you mean {' or '.join(near)}?" if near else ""


class Options:
    """The parsed options. It notes which were asked for, so that `finish` can refuse the rest."""

    def __init__(self, text: str) -> None:
        self._values, self._asked = dict[str, str](), list[str]()
        while text.strip():
            if not (match := _OPTION.match(text)):
                raise TargetError(f"a target's options have the form -name=value, which {text.split()[0]!r} does not")
            name, value, text = match[1].replace("_", "-"), match[3], text[match.end() :]
            if self._values.setdefault(name, value) != value:
                raise TargetError(f"the target option -{name} is given twice")

    def take(self, name: str) -> str | None:
        self._asked.append(name)
        return self._values.pop(name, None)

    def words(self, name: str) -> tuple[str, ...]:
        return tuple(filter(None, (self.take(name) or "").split(",")))

    def choices(self, name: str, allowed: Sequence[str]) -> tuple[str, ...]:
        words = self.words(name)
        if unknown := [word for word in words if word not in allowed]:
            raise TargetError(f"-{name} cannot be {unknown[0]!r} for this target; the choices are {', '.join(allowed)}")
        return tuple(dict.fromkeys(words))

    def flag(self, name: str) -> bool:
        if (text := self.take(name)) not in (None, "0", "1"):
            raise TargetError(f"-{name} must be 0 or 1, not {text!r}")
        return text == "1"

    def count(self, name: str) -> int | None:
        if (text := self.take(name)) is not None and not re.fullmatch(r"[1-9][0-9]{0,3}", text):
            raise TargetError(f"-{name} must be a whole number from 1 to 9999, not {text!r}")
        return None if text is None else int(text)

    def size(self, name: str) -> int | None:
        """In bytes."""
        if (text := self.take(name)) is None:
            return None
        match = re.fullmatch(r"([0-9]{1,10})(?:([KM])(?:I?B)?)?", text.upper())
        if not match or (size := int(match[1]) * _UNITS[match[2] or ""]) < _UNITS["K"]:
            raise TargetError(f"-{name} must be a size from 1K up, such as 32768, 512K or 2M, not {text!r}")
        return size

    def finish(self) -> None:
        if self._values:
            name, asked = f"-{next(iter(self._values))}", [f"-{name}" for name in self._asked]
            raise TargetError(
                f"this target has no option {name}.{near_matches(name, asked)} Its options are {', '.join(asked)}."
            )
