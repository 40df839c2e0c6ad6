"""Masked accesses beside pages that end the process if they are touched."""

import numpy as np
import pytest
from guarded import Block
from native import each_target, load, run, trace

from tensmith import dtypes
from tensmith.dtypes import int32, int64
from tensmith.loops import builder as B
from tensmith.loops import expr as E

each_size = pytest.mark.parametrize(
    "dtype", [dtypes.bool_, dtypes.int8, dtypes.bfloat16, dtypes.float32, dtypes.int64], ids=str
)


def guarded(values, edge):
    array = Block(values.nbytes, edge).bytes.view(values.dtype)
    array[:] = values
    return array


def lane_numbers(lanes):
    return E.const(tuple(range(lanes)), int64)


@each_target
@each_size
@pytest.mark.parametrize("lanes", [1, 5, 16])
@pytest.mark.parametrize("indices", [None, int32, int64], ids=["adjacent", "int32", "int64"])
def test_lanes_outside_the_mask_are_not_touched(target, dtype, lanes, indices):
    step, seen = 1 if indices is None else 3, np.ones(lanes, dtype.numpy)

    def body(source, copy, seen, first, count):
        mask = E.in_range(lane_numbers(lanes) + first, 0, count)
        spread = indices and E.cast(lane_numbers(lanes) * (step + (count >> 20)), indices)
        offset = B.index_from(first, -lanes, 0) * step
        seen[0] = value = (source + offset).load(lanes, mask, spread)
        (copy + offset).store(value, mask, spread)

    call = load([trace(body, seen, seen, seen, 0, 0)], target)
    for count in range(1, lanes + 1):
        values = np.arange(1, (count - 1) * step + 2).astype(dtype.numpy)
        for edge, first in [("end", 0), ("start", count - lanes)]:
            source, copy = guarded(values, edge), guarded(np.zeros_like(values), edge)
            call(source, copy, seen, first, count)
            assert seen.tolist() == [0] * -first + values[::step].tolist() + [0] * (lanes - count + first)
            assert copy.tolist() == [x if i % step == 0 else 0 for i, x in enumerate(values.tolist())]
    call(0, 0, seen, 0, 0)
    assert not seen.any()


@each_target
@each_size
def test_one_condition_can_mask_a_whole_vector(target, dtype):
    values = np.arange(1, 9).astype(dtype.numpy)
    copy, seen = np.zeros_like(values), np.ones_like(values)

    def body(source, copy, seen, wanted):
        source.prefetch(1)
        seen[0] = value = source.load(8, wanted > 0)
        copy.store(value, E.splat(wanted > 0, 8))

    call = load([trace(body, values, copy, seen, 0)], target)
    call(0, 0, seen, 0)
    assert not seen.any()
    call(values, copy, seen, 1)
    assert seen.tolist() == copy.tolist() == values.tolist()


@each_target
@each_size
def test_constant_masks_and_offsets(target, dtype):
    values = np.arange(1, 8).astype(dtype.numpy)
    source, copy, turned = guarded(values, "end"), *(guarded(np.zeros_like(values), "end") for _ in range(2))
    mask = E.const(tuple(lane < 7 for lane in range(16)), dtypes.bool_)
    backwards = E.const(tuple(range(0, -16, -1)), int64)

    def body(source, copy, turned):
        copy.store(source.load(16, mask), mask)
        turned.store((source + 6).load(16, mask, backwards), mask)
        source.store(source[0], spread=E.const((6, 2), int64))

    run(body, source, copy, turned, target=target)
    assert copy.tolist() == turned[::-1].tolist() == values.tolist()
    assert source.tolist() == values[[0, 1, 0, 3, 4, 5, 0]].tolist()
