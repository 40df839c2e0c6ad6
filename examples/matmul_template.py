"""A matrix product as a tunable template. Usage: python examples/matmul_template.py [SIZE [TRIALS]]."""

import sys

import numpy as np

from tensmith import autotune, te

size = int(sys.argv[1]) if len(sys.argv) > 1 else 512
trials = int(sys.argv[2]) if len(sys.argv) > 2 else 48


@autotune.template("example/matmul")
def matmul(n):
    A, B, k = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B"), te.reduce_axis((0, n), "k")
    C = te.compute((n, n), lambda y, x: te.sum(A[y, k] * B[k, x], axis=k), name="C")
    s, cfg, (y, x) = te.create_schedule(C.op), autotune.get_config(), C.op.axis
    panel = s.cache_read(B, "local", [C])  # the columns of B that one strip of C needs, side by side

    cfg.define_split("tile_y", y, num_outputs=2, policy="candidate", candidate=[[-1, 4], [-1, 6], [-1, 8], [-1, 12]])
    cfg.define_split("tile_x", x, num_outputs=2, policy="power2", filter=lambda tile: 8 <= tile.size[-1] <= 64)
    cfg.define_knob("unroll_k", [1, 2, 4])
    (yo, yi), (xo, xi) = cfg["tile_y"].apply(s, C, y), cfg["tile_x"].apply(s, C, x)
    ko, ki = s[C].split(k, factor=cfg["unroll_k"].val)

    s[C].reorder(xo, yo, ko, ki, yi, xi)  # the tile of yi and xi stays in registers while k runs
    s[C].parallel(xo)
    s[C].unroll(ki)
    s[C].unroll(yi)
    s[C].vectorize(xi)
    s[panel].compute_at(s[C], xo)
    s[panel].vectorize(panel.op.axis[1])
    return s, [A, B, C]


task = autotune.task.create("example/matmul", args=(size,), target="llvm")
tuner = autotune.XGBTuner(task)
tuner.tune(trials, callbacks=[autotune.callback.progress_bar(trials), autotune.callback.log_to_file("matmul.jsonl")])

with autotune.apply_history_best("matmul.jsonl"):
    function = te.build(*matmul(size), target="llvm")

a, b, c = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
function(a, b, c)
profile = function.model.profile({"A": a, "B": b})
np.testing.assert_allclose(c, a @ b, atol=1e-3)
print(f"{tuner.best.choice}: {profile.gflops:.0f} GFLOP/s, {profile.share_of_peak:.0%} of peak")
