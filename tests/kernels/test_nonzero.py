import numpy as np
from graphs import traced
from guarded import run_guarded
from native import each_target

from tensmith import compiler, ops
from tensmith.dtypes import bool_


@each_target
def test_positions_at_any_density(target):
    artifact = compiler.compile_graph(traced(ops.nonzero, x=(("n",), bool_)), target)
    rng = np.random.default_rng(0)
    for size, density in [(0, 1), (5, 0), (8192, 1), (8193, 0.5), (30011, 0.001), (30011, 1)]:
        x = rng.random(size) < density
        np.testing.assert_array_equal(run_guarded(artifact, {"x": x})[0], np.nonzero(x))
