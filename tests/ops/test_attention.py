import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats


def test_grouped_heads_with_a_growing_cache():
    def feeds(new, past):
        tokens = [floats(2, new, width, seed=i) for i, width in enumerate((32, 16, 12))]
        return dict(
            zip(["x0", "x1", "x2", "x4", "x5"], [*tokens, floats(2, 2, past, 8), floats(2, 2, past, 6)], strict=True)
        )

    q, k, v, *past = feeds(5, 0).values()
    inputs = *(Open(x, "bs.") for x in (q, k, v)), None, *(Open(x, "b.p.") for x in past)
    node = OneNode("Attention", *inputs, q_num_heads=4, kv_num_heads=2, is_causal=1, outputs=3, opset=23)
    for new, past in [(5, 0), (1, 20), (3, 4)]:
        node.matches_reference(**feeds(new, past))


def test_a_query_with_no_keys_gives_zero():
    mask = floats(2, 1, 4, 5) > 0  # and one key short
    mask[0, 0, 1] = False
    inputs = floats(2, 3, 4, 8), floats(2, 3, 6, 8), floats(2, 3, 6, 8, seed=1), mask, None, None, np.array([5, 2])
    node = OneNode("Attention", *inputs, is_causal=1, left_window_size=2, softcap=2.0, opset=25)
    node.matches_reference()
    assert not node.run()[0][0, :, 1].any()


@pytest.mark.parametrize(("shape", "interleaved", "rotated"), [((2, 3, 5, 8), 0, 8), ((2, 5, 24), 1, 4)])
def test_rotary_embedding(shape, interleaved, rotated):
    angles = floats(9, rotated // 2)
    inputs = floats(*shape), fixed(np.cos(angles)), fixed(np.sin(angles)), np.arange(10).reshape(2, 5) % 9
    attributes = {"num_heads": 3, "interleaved": interleaved, "rotary_embedding_dim": rotated}
    OneNode("RotaryEmbedding", *inputs, opset=23, **attributes).matches_runtime()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_decoding_joins_blocks_of_keys_some_of_which_are_all_masked(dtype):
    mask = np.ones((2, 1, 2, 700), bool)
    mask[0, ..., :400] = mask[1, :, 0, 3:] = mask[1, :, 1] = False
    keys, values = (Open(floats(2, 2, 700, width, dtype=dtype), "..k.") for width in (24, 40))
    node = OneNode("Attention", 3 * floats(2, 6, 2, 24, dtype=dtype), keys, values, Open(mask, "...k"), opset=23)
    node.matches_reference(2e-5 if dtype == np.float32 else 5e-3)
