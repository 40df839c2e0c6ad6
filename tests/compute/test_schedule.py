import numpy as np
import pytest
from graphs import traced
from guarded import run_guarded
from native import each_target

from tensmith import compiler, ops
from tensmith.dtypes import int8, int16, int32, int64


@each_target
@pytest.mark.parametrize("wide", [int32, int64], ids=str)
def test_a_tail_of_one_narrowed_element_writes_no_further(target, wide):
    graph = traced(lambda x: [ops.cast(x, int8), ops.cast(x, int16)], x=((33,), wide))
    results = run_guarded(compiler.compile_graph(graph, target), {"x": np.arange(33, dtype=wide.numpy)})
    assert [result.tolist() for result in results] == [list(range(33))] * 2
