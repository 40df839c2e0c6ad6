"""Depthwise convolutions whose weights a run computes, as in CondConv and in trackers."""

import pytest
from onnx_text import assert_matches_oracle, floats, model


@pytest.mark.parametrize(("channels", "size", "stride"), [(16, 3, 1), (37, 5, 2), (70, 3, 2)])
def test_computed_weights_run_on_the_depthwise_kernel(channels, size, stride):
    mixing, filters = (channels, 2, 1, 1), (channels, 1, size, size)
    proto = model(f"""(float[n,2,9,11] x, float{list(mixing)} m, float{list(filters)} w) => (float[n,?,?,?] y) {{
        mixed = Conv(x, m) v = Tanh(w)
        y = Conv<group={channels}, strides=[{stride},{stride}], pads=[1,1,1,1]>(mixed, v) }}""")
    cases = ([floats(n, 2, 9, 11), floats(*mixing), floats(*filters)] for n in (1, 2))
    assert any("depthwise" in kernel.config for kernel in assert_matches_oracle(proto, *cases).artifact.kernels)
