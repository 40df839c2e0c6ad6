"""Logs from releases in which each microkernel had kernels of its own."""

import json
from dataclasses import replace

import pytest
from graphs import traced, weight

from tensmith import autotune, ops
from tensmith.dispatch import Choice, log
from tensmith.dispatch.records import Trial
from tensmith.dispatch.renamed import current
from tensmith.plan import make_plan
from tensmith.target import get_target

TILE = {"rows": 3, "vectors": 1, "unroll": 1, "prefetch": False}
IMAGE = {"task_pixels": 64, "task_width": 0, "task_channels": 32, "by_pixels": True}
KNOBS = {
    "matmul": {**TILE, "depth": 0, "task_rows": 9, "task_columns": 32, "by_rows": True},
    "conv": {**TILE, "depth": 0, "wrap": False, **IMAGE},
    "winograd": {**TILE, "tile_height": 2, "tile_width": 2, "late_weights": False, **IMAGE},
}
RELEASED = "matmul matmul_paired matmul_int16 matmul_bf16 conv conv_paired conv_halves conv_int16 conv_bf16"


@pytest.mark.parametrize("name", [*RELEASED.split(), "winograd", "winograd_int16"])
def test_a_released_kernels_record_applies(name, tmp_path):
    kernel, _, variant = name.partition("_")
    target = replace(get_target("znver4", 2), precisions=(variant,) if "16" in variant else ())
    window = ops.Window.square(3 if kernel == "winograd" else 1)
    if kernel == "matmul":
        graph = traced(lambda x: ops.matmul(x, weight(32, 32)), x=(40, 32))
    else:
        graph = traced(lambda x: ops.conv(x, weight(32, 32, *window.size), None, window), x=(1, 32, 9, 9))
    (task,) = autotune.extract_from_program(graph, target=target)
    log.append(path := tmp_path / "log", [Trial(task.setting, Choice(name, KNOBS[kernel]), False, (1e-3,), 0.5)])
    assert json.loads(path.read_text())["implementation"] == name
    with autotune.apply_history_best(path):
        (group,) = make_plan(graph, target).groups()
    assert group.choice.label == name.replace("halves", "half_vector") and group.choice.config["rows"] == 3
    assert group.choice.config.keys() == task.config_space.knobs[kernel].keys()


def test_a_users_implementation_of_the_same_name_is_left_alone():
    assert current(choice := Choice("winograd", {"tile": 4})) == choice
