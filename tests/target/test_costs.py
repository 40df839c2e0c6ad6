import json
import math
from dataclasses import replace

import pytest

from tensmith.errors import TargetError
from tensmith.target import NAMES, Target, get_target
from tensmith.target.costs import ROWS, costs_of
from tensmith.target.processors import PROCESSORS, describe


def family(description):
    return get_target(description).costs.family


def through_json(data):
    return Target.from_json(json.loads(json.dumps(data)))


def test_each_row_is_sane_and_says_where_it_is_from():
    for name, row in ROWS.items():
        assert row.l2_bytes >= row.l3_bytes >= row.memory_bytes, name
        assert row.memory_bytes <= row.shared_memory_bytes <= row.cores_per_l3 * row.memory_bytes, name
        assert row.adders <= row.multipliers and row.cores_per_l2 <= row.cores_per_l3, name
        assert row.sharing_bytes <= row.l3_bytes and row.task_cycles < row.launch_cycles, name
        assert ("measured" in row.source) == (name in ("Zen 3", "Zen 4", "Zen 5")), name


def test_each_processor_has_a_row_of_its_architecture_and_each_row_a_processor():
    targets = [get_target(name) for name in NAMES]
    for target in targets:
        is_arm = target.costs.family.startswith(("Cortex", "Neoverse", "Apple"))
        assert is_arm == (target.architecture == "aarch64"), target.name
    assert {target.costs.family for target in targets} == set(ROWS)


def test_the_rows_give_the_makers_peak_operations_a_cycle():
    peaks = {"znver2": 32, "znver3": 32, "znver4": 32, "znver5": 64, "skylake": 32, "tigerlake": 32, "alderlake": 32}
    peaks |= {"gracemont": 16, "cascadelake": 64, "sapphirerapids": 64, "neoverse-n1": 16, "neoverse-v2": 32}
    for name, peak in peaks.items():
        target = get_target(name)
        assert 2 * target.costs.multipliers * target.vector_bytes / 4 == peak, name


@pytest.mark.parametrize(
    ("cpu", "nearest"),
    [
        ("znver1", "Zen 2"),
        ("znver7", "Zen 5"),
        ("broadwell", "Skylake"),
        ("cooperlake", "Cascade Lake"),
        ("razorlake", "Arrow Lake"),
        ("coralrapids", "Granite Rapids"),
        ("sierraforest", "Gracemont"),
        ("cortex-a510", "Cortex-A53"),
        ("cortex-a78c", "Neoverse N1"),
        ("cortex-a720", "Neoverse N2"),
        ("neoverse-v5", "Neoverse V2"),
        ("apple-m9", "Apple M"),
    ],
)
def test_a_name_without_a_row_takes_its_nearest_relatives(cpu, nearest):
    assert costs_of(cpu).family == nearest


def test_a_processor_without_a_name_takes_the_nearest_row_by_its_features_and_maker():
    assert [family(name) for name in ("x86-64", "avx2", "avx512", "aarch64")] == [
        "Nehalem", "Zen 3", "Skylake server", "Neoverse N1",
    ]  # fmt: skip
    assert family("avx512 -mattr=+avx512vnni") == "Cascade Lake"
    unknown = PROCESSORS["znver5"]._replace(cpu="generic")
    assert describe(unknown, "new").costs.family == "Sapphire Rapids"
    assert describe(unknown._replace(is_amd=True), "new").costs.family == "Zen 5"


def test_rates_are_counted_in_the_targets_vectors():
    wide, narrow = get_target("znver4").costs, get_target("znver4 -mattr=-avx512f").costs
    assert (wide.multipliers, narrow.multipliers) == (1, 2) and narrow.loads == 2 * wide.loads
    assert wide.l2_bytes == narrow.l2_bytes and wide.for_vectors(64) == wide
    assert Target("avx512", costs=narrow).costs == wide


def test_memory_is_limited_by_each_core_and_by_each_l3():
    costs = replace(ROWS["Zen 3"], memory_bytes=6, shared_memory_bytes=10, cores_per_l3=8)
    assert [costs.memory_rate(cores) for cores in (1, 2, 8, 32)] == [6, 10, 10, 40]


def test_a_users_costs_survive_json():
    target = Target("avx2", costs=replace(get_target("avx2").costs, adders=2, source="mine"))
    assert target != get_target("avx2") and through_json(target.to_json()) == target


def test_a_file_may_hold_no_costs_or_other_ones():
    target = get_target("znver4")
    data = target.to_json()
    del data["costs"]
    assert through_json(data) == through_json(data | {"has_adders": False}) == target
    other = through_json(data | {"costs": {"loads": 0.5, "matrix_units": 1}})
    assert other.costs == replace(target.costs, loads=0.5)


@pytest.mark.parametrize("costs", [None, [1], {"loads": "many"}])
def test_damaged_costs_in_a_file_are_refused(costs):
    with pytest.raises(TargetError):
        through_json(get_target("avx2").to_json() | {"costs": costs})


@pytest.mark.parametrize(
    ("name", "value"),
    [("loads", 0), ("adders", -1), ("l2_bytes", math.nan), ("stores", "1"), ("cores_per_l3", 1.5), ("family", 3)],
)
def test_a_cost_that_makes_no_sense_is_refused_by_name(name, value):
    with pytest.raises(TargetError, match=f"the cost {name} must be .*, not {value!r}"):
        replace(ROWS["Zen 3"], **{name: value})


def test_costs_of_another_type_are_refused():
    with pytest.raises(TargetError, match=r"must be a Costs.*replace"):
        Target("avx2", costs={"adders": 2})
