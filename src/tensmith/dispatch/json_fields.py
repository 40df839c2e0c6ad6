"""Checked reads of parsed JSON. Each raises ValueError for a value of the wrong kind."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")


def expect(kind: type[T], value: object) -> T:
    if type(value) is not kind:
        raise ValueError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def list_of(kind: type[T], values: object) -> tuple[T, ...]:
    return tuple(expect(kind, value) for value in expect(list, values))


def number(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1e100:
        raise ValueError(f"{value!r:.40} is not a number from 0 up")
    return float(value)
