"""Checks on the numbers that users pass as options."""

from __future__ import annotations

from numbers import Integral, Real

from tensmith.errors import InputError


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")


def check_amount(name: str, value: object, may_be_zero: bool = False) -> None:
    """For a time or a tolerance: a finite number that is not negative."""
    if not isinstance(value, Real) or not 0 <= float(value) < 1e9 or (value == 0 and not may_be_zero):
        raise InputError(f"{name} must be a number {'from 0 up' if may_be_zero else 'above 0'}, not {value!r}")
