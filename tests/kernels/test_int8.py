"""What a user can rely on with `precision="int8"`, with samples and without."""

import numpy as np
import onnx_text
import pytest
from emulated import Program
from native import HOST
from one_product import implementations, on_microkernel, product

import tensmith as ts
from tensmith import ops
from tensmith.graph import GraphBuilder, constant
from tensmith.kernels.gemm.quantizing import InputStatistics, quantize
from tensmith.ops.windows import Window

pytestmark = pytest.mark.skipif(not HOST.dot_in("int8"), reason="this CPU has no 8-bit dot instruction")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(result, expected, axis=None):
    return np.linalg.norm(result - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def uneven_rows(seed, depth=300):
    """Correlated channels, a few of them large and off centre, as those of a transformer's residual are."""
    x = normal(24, 12, seed=seed) @ normal(12, depth, seed=99) / 3 + normal(24, depth, seed=seed + 1000) / 4
    x[:, ::37] = 40 * x[:, ::37] + 90
    return x


def uneven_weights(depth=300):
    weights = normal(depth, 64)
    weights[::37] /= 40
    return weights


@pytest.mark.parametrize("depth", [61, 256, 300, 777])
def test_rows_of_any_magnitude_keep_their_precision(depth):
    weights, x = normal(depth, 70) / 30, np.float32(normal(24, depth, seed=1) * np.logspace(-30, 37, 24)[:, None])
    model = product(weights, precision="int8")
    assert implementations(model) == {"matmul_int8"}
    for rows in (x, abs(x), -abs(x)):
        assert error(model(rows), rows.astype(np.float64) @ weights, axis=1).max() < 0.02


@pytest.mark.parametrize("samples", [None, [uneven_rows(seed, 200) for seed in range(4)]])
def test_what_is_not_finite_spoils_its_own_row_or_column_only(samples):
    weights, x = normal(200, 64), normal(24, 200, seed=1)
    x[1, 7], x[2, 199], x[3, 0], x[4, 9] = np.nan, np.inf, -np.inf, -np.nan
    weights[5, 9], weights[6, 10], weights[:, 11] = np.nan, np.inf, 0
    result = product(weights, precision="int8", samples=samples and [*samples, x])(x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.isfinite(result), np.isfinite(x @ weights))
    assert not result[5:, 11].any()


@pytest.mark.skipif(HOST.architecture != "x86_64", reason="only x86 has a dot of unsigned by signed bytes")
@pytest.mark.parametrize("depth", [20, 64, 128, 300, 1030])
def test_pairing_is_exact_even_where_both_operands_are_at_their_ends(depth):
    """Each block has only its two extreme codes, so nothing is rounded but the rows' zero points."""
    weights, x = np.sign(normal(depth, 70)), np.sign(normal(24, depth, seed=1))
    x[:8], x[8:16] = np.maximum(x[:8], 0), np.minimum(x[8:16], 0)
    result = on_microkernel("int7", weights, precision="mixed")(x)
    assert error(result, x @ weights, axis=1).max() < 0.03 and error(result[:16], x[:16] @ weights) < 1e-3


def test_zeros_give_zeros():
    assert not product(normal(200, 64), precision="int8")(np.zeros((24, 200), np.float32)).any()


def test_samples_cut_the_error_on_other_inputs():
    weights, x, samples = uneven_weights(), uneven_rows(50), list(map(uneven_rows, range(16)))
    plain, calibrated = (product(weights, precision="int8", samples=given) for given in (None, samples))
    assert plain.artifact.objects == calibrated.artifact.objects
    assert error(calibrated(x), x @ weights) < min(0.012, error(plain(x), x @ weights) / 3)


@pytest.mark.parametrize("factor", [30, -1e6, 1e-6])
def test_an_input_far_larger_or_smaller_than_the_samples_keeps_its_accuracy(factor):
    weights, x = uneven_weights(), factor * uneven_rows(50)
    model = product(weights, precision="int8", samples=list(map(uneven_rows, range(4))))
    assert error(model(x), x @ weights) < 0.03


@pytest.mark.parametrize("huge", [1e6, 3e38])
def test_a_huge_value_in_a_sample_does_not_spoil_other_inputs(huge):
    weights, samples, x = normal(128, 64), normal(8, 24, 128), normal(24, 128, seed=1)
    samples[3, 5, 7] = huge
    assert error(product(weights, precision="int8", samples=samples)(x), x @ weights) < 0.02


def test_samples_that_are_too_few_to_help_get_a_warning(caplog):
    product(normal(128, 64), precision="int8", samples=[normal(24, 128), np.full((24, 128), np.nan, np.float32)])
    assert "too few to calibrate with: no layer read more than 24 finite rows" in caplog.text


def test_a_channel_that_the_samples_left_at_zero_may_come_alive():
    weights, samples, x = normal(128, 64), np.maximum(normal(8, 24, 128), 0), np.maximum(normal(24, 128, seed=1), 0)
    samples[..., :20] = 0
    assert error(product(weights, precision="int8", samples=samples)(x), x @ weights) < 0.02


def test_error_feedback_beats_rounding_to_the_nearest_and_leaves_no_bias():
    weights, x = normal(300, 64), np.maximum(normal(1440, 12) @ normal(12, 300, seed=1), 0)
    (statistics := InputStatistics.empty(300, 160)).add(x[:1000])
    codes, scales, factors = quantize(weights[None], 160, 8, statistics)
    steps, seen = np.repeat(scales[0], 160, 0)[:300], x[1000:] * factors
    nearest = np.rint(weights / factors[:, None] / steps) * steps
    missed = seen @ (codes[0] * steps) - x[1000:] @ weights
    assert np.linalg.norm(missed) < 0.8 * np.linalg.norm(seen @ (nearest - weights / factors[:, None]))
    assert abs(missed.mean(0)).mean() < 0.3 * abs((seen @ nearest - x[1000:] @ weights).mean(0)).mean()


def test_rows_that_never_vary_calibrate():
    """As a layer's do behind a bias, if the samples are zeros."""
    weights, row, statistics = normal(64, 8), normal(64, seed=1), InputStatistics.empty(64, 64)
    row[0], row[1] = row[0] + 1e5, row[1] * 1e4
    for _ in range(16):
        statistics.add(np.tile(row, (49, 1)))
    codes, scales, factors = quantize(weights[None], 64, 8, statistics)
    assert error((row * factors) @ (codes[0] * scales[0]), row @ weights) < 2e-3


@pytest.mark.parametrize("bits", [7, 8])
def test_the_codes_of_subnormal_weights_stay_in_range(bits):
    codes = quantize(np.full((1, 8, 1), 2.4e-43 * 2.0 ** (bits - 8), np.float32), 8, bits).codes
    assert (codes == 2 ** (bits - 1) - 1).all()


def convolutions(size=12):
    with GraphBuilder() as builder:
        x = builder.input("x", ("batch", 96, size, size))
        x = ops.relu(ops.conv(x, constant(normal(96, 96, 3, 3) / 30), None, Window.square(3, stride=2, padding=1)))
        return builder.finish([ops.conv(x, constant(normal(80, 96, 1, 1) / 10), None, Window.square(1))])


def test_a_saved_model_carries_its_calibration_and_an_image_does_not_depend_on_its_batch(tmp_path):
    samples, x = normal(4, 2, 96, 12, 12) + 5, normal(3, 96, 12, 12, seed=1) + 5
    model = ts.compile(convolutions(), precision="int8", samples=samples)
    assert "conv_int8" in implementations(model)
    assert error(model(x), ts.compile(convolutions())(x)) < 0.015
    model.save(tmp_path / "model.tsm")
    np.testing.assert_array_equal(ts.load(tmp_path / "model.tsm")(x), model(x))
    np.testing.assert_array_equal(model(x[1:2]), model(x)[1:2])


def test_builds_for_other_inputs_than_the_samples_have_do_without_them():
    proto = onnx_text.model("(float[2] x, float s, float b) => (float[2] y) <float b = {1}> { y = Sum(x, s, b) }")
    feeds, two = {"x": np.float32([1, 2]), "s": np.float32(3)}, np.float32(2)
    session = ts.InferenceSession(proto.SerializeToString(), precision="int8", samples=feeds)
    assert session.run(None, feeds | {"s": np.float32([3])})[0].tolist() == [5, 6]
    assert session.run(None, feeds | {"b": two})[0].tolist() == [6, 7]


def test_a_model_that_no_samples_can_suit_says_so_at_once():
    summing = onnx_text.model("(float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    with pytest.raises(ts.UnsupportedError, match="cannot be calibrated"):
        ts.compile(summing, precision="int8", samples={"x": normal(2, 3), "axes": np.int64([0])})
    joining = onnx_text.model("(float[n, 3] past, float[m, 3] x) => (float[k, 3] y) { y = Concat<axis = 0>(past, x) }")
    with pytest.raises(ts.InputError, match="cannot be calibrated"):
        ts.StatefulModel(joining, {"y": "past"}, precision="int8", samples={"past": normal(2, 3), "x": normal(1, 3)})


def test_a_library_for_arm_is_calibrated_here(tmp_path):
    weights, x, samples = uneven_weights(), uneven_rows(50), list(map(uneven_rows, range(8)))
    model = product(weights, precision="int8", samples=samples, target="aarch64-dotprod")
    assert implementations(model) == {"matmul_int8"}
    assert error(Program(model, tmp_path, "max").run({"x": x})[0], x @ weights) < 0.012


def test_without_an_8_bit_dot_it_takes_int16():
    model = product(normal(200, 64), precision="int8", samples=normal(2, 24, 200), target="x86-64")
    assert implementations(model) == {"matmul_int16"}


@pytest.mark.parametrize(("name", "most"), [("int8_weights", 0.008), ("int4_weights", 0.12)])
def test_few_rows_may_take_weights_in_fewer_bits(name, most):
    weights, x = normal(288, 70), normal(2, 288, seed=1)
    weights[5, 9], weights[:, 11] = np.inf, 0
    result, finite = on_microkernel(name, weights, 2, precision="mixed")(x), np.arange(70) != 9
    assert np.isnan(result[:, 9]).all() and not result[:, 11].any()
    assert most / 3 < error(result[:, finite], x @ weights[:, finite]) < most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": normal(2, 24, 200)}, "samples are for the precision 'int8'"),
        ({"precision": "int8", "samples": []}, "empty"),
        ({"precision": "int8", "samples": [normal(24, 200), normal(24, 20)]}, r"sample 2 of 2 .* shape \(24, 20\)"),
        ({"precision": "int8", "samples": [np.zeros((24, 200))]}, "sample 1 of 1 .* float64"),
        ({"precision": "int8", "tolerance": 0.1}, "from a log"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ts.InputError, match=message):
        product(normal(200, 64), **options)
