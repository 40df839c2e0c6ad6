import json
import os
import platform
from dataclasses import replace
from pathlib import Path

import pytest

from tensmith.dtypes import float32, int8, int32, uint8
from tensmith.errors import TargetError
from tensmith.target import NAMES, Target, _cache_sizes, _quotas, available_cores, get_target


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.parametrize("name", NAMES)
def test_a_target_survives_json(name):
    target = get_target(name, cores=3)
    assert Target.from_json(json.loads(json.dumps(target.to_json()))) == target


def test_named_targets():
    targets = [get_target(name) for name in ("avx512", "avx2", "x86-64", "aarch64")]
    assert [(t.lanes(float32), t.registers, t.has_fma, t.has_masks) for t in targets] == [
        (16, 32, True, True),
        (8, 16, True, False),
        (4, 16, False, False),
        (4, 32, True, False),
    ]
    assert [get_target(name).dot(uint8, int8, int32).depth for name in ("avx512", "cascadelake")] == [1, 4]
    assert get_target("neoverse-n1").dot(int8, int8, int32).depth == 4
    assert get_target(targets[0], cores=5) == replace(targets[0], cores=5)


def test_bad_descriptions_are_refused():
    with pytest.raises(TargetError, match="Did you mean avx512"):
        get_target("AVX-512")
    with pytest.raises(TargetError, match="threads"):
        get_target(cores=0)
    with pytest.raises(TargetError, match="not a description"):
        Target.from_json({"cpu": "haswell"})


def test_the_host_agrees_with_the_kernel():
    host, flags = get_target(), Path("/proc/cpuinfo").read_text().split()
    assert host.vector_bytes == (64 if "avx512bw" in flags else 32 if "avx2" in flags else 16)
    assert host.missing_here() == ()
    assert replace(host, features=host.features | {"unheard-of"}).missing_here() == ("unheard-of",)
    foreign = get_target("aarch64" if platform.machine() == "x86_64" else "x86-64")
    assert foreign.missing_here() == (foreign.architecture,)


def test_cores_follow_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert available_cores() == get_target().cores == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"self": "0::/pod/app", "pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, [3]),
        ({"self": "0::/", "cpu.max": "50000 100000"}, [1]),
        (
            {
                "self": "4:cpu,cpuacct:/hidden",
                "cpu,cpuacct/cpu.cfs_quota_us": "4",
                "cpu,cpuacct/cpu.cfs_period_us": "2",
            },
            [2],
        ),
        ({"self": "4:cpu:/\n3:memory:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ({}, []),
    ],
)
def test_control_group_limits(tmp_path, files, expected):
    write(tmp_path, files)
    assert list(_quotas(tmp_path / "self", tmp_path)) == expected


def test_cache_sizes_leave_out_instructions(tmp_path):
    for index, entry in enumerate([("Data", "1", "48K"), ("Instruction", "1", "32K"), ("Unified", "2", "1024K")]):
        write(tmp_path / f"index{index}", dict(zip(("type", "level", "size"), entry, strict=True)))
    assert _cache_sizes(tmp_path) == {1: 48, 2: 1024}
