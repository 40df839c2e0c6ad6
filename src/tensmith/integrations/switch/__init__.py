"""The switch that gives Tensmith the sessions that any library opens in ONNX Runtime.

Importing it loads neither engine, since `tensmith exec` does so in every process that only asks for ONNX Runtime.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from tensmith.arguments import check_count
from tensmith.errors import InputError
from tensmith.integrations.switch import stand_in
from tensmith.integrations.switch.settings import settings


def patch_onnxruntime(*, check: int = 0, **options: Any) -> None:
    """From now on, Tensmith runs every CPU session that this process opens in ONNX Runtime.

    A model that Tensmith refuses falls back to ONNX Runtime, with a warning. If that is not installed, Tensmith stands
    in for it. A later call replaces the options, for the sessions that are opened after it.

    Args:
        check: How many of each model's first calls to make in both engines. A line on standard error compares each.
        options: Those of `compile`. Of `shapes`, each model takes the entries for its own inputs.
    """
    options = checked_options(check, options)
    try:
        runtime = import_module("onnxruntime")
    except ModuleNotFoundError as error:
        if error.name != "onnxruntime":
            raise
        runtime = stand_in.install()
    if check and stand_in.is_stand_in(runtime):
        raise InputError(NOTHING_TO_CHECK)
    settings.check, settings.options = check, options
    if not stand_in.is_stand_in(runtime):
        take_over()


NOTHING_TO_CHECK = "checking compares with ONNX Runtime, which is not installed: pip install onnxruntime"


def checked_options(check: int, options: dict[str, Any]) -> dict[str, Any]:
    """A mistake in them must fail now. Later, it would pass for a model that Tensmith refuses."""
    check_count("check", check, least=0)
    if not options:  # the usual case need not wait for these imports
        return options
    from tensmith.api.compile import check_options
    from tensmith.api.options import checked_target, records_within
    from tensmith.dispatch import apply_history_best
    from tensmith.frontends.sources import checked_shapes

    check_options(options, "patch_onnxruntime")
    checked_target(options.get("target"), options.get("threads"), options.get("precision", "fp32"))
    checked_shapes(options.get("shapes"))
    if options.get("example_inputs") is not None:
        raise InputError("example_inputs belong to one model: give shapes, from which each model takes its own")
    if options.get("samples") is not None:
        raise InputError("samples belong to one model: tune it with them, and give the log as records")
    records_within(options.get("records"), options.get("tolerance"), options.get("precision", "fp32"))
    if (records := options.get("records")) is not None:
        listed = records if isinstance(records, Iterable) and not isinstance(records, str) else [records]
        # The program may change its directory before it opens a session.
        options = {
            **options,
            "records": [Path(x).absolute() if isinstance(x, str | os.PathLike) else x for x in listed],
        }
        with apply_history_best(options["records"]):
            pass
    return options


def take_over() -> None:
    """For the real package, once it is imported."""
    from tensmith.integrations.switch.native import replace_classes

    replace_classes()
