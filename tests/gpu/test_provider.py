"""Programs written for ONNX Runtime's CUDA provider."""

import gc

import numpy as np
import onnx
import onnxruntime
import pytest
from decoders import caches, decoder, passing, steps
from onnx_text import floats, model
from simulated_gpu import Driver, simulated

import tensmith as ort
from tensmith.errors import InputError, TargetError
from tensmith.target import cuda_driver

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MODEL = model("(float[n, 3] x, float[n, 3] w) => (float[n, 3] y, float[n, 3] z) { y = Add(x, w) z = Neg(w) }")
CONTENT, X, W = MODEL.SerializeToString(), floats(2, 3), floats(2, 3, seed=1)

pytestmark = pytest.mark.filterwarnings("error:the provider")


def on_gpu(array):
    return ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def test_without_a_gpu_the_cpu_stands_in(monkeypatch):
    def missing():
        raise TargetError("the package cuda-bindings is missing")

    monkeypatch.setattr(cuda_driver, "bindings", missing)
    monkeypatch.setattr(cuda_driver, "describe", cuda_driver.describe.__wrapped__)
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider.*cuda-bindings"):
        session = ort.InferenceSession(CONTENT, providers=[(CUDA, {"device_id": 3})])
    assert session.get_providers() == [CPU]
    np.testing.assert_array_equal(session.run(["y"], {"x": X, "w": W}), [X + W])
    with pytest.raises(TargetError, match="cuda-bindings"):
        on_gpu(X)


def test_the_first_provider_that_works_decides(gpu):
    assert (ort.get_available_providers(), ort.get_device()) == ([CUDA, CPU], "GPU")
    for providers in (None, [CPU, CUDA]):
        assert ort.InferenceSession(CONTENT, providers=providers).get_providers() == [CPU]
    with pytest.warns(UserWarning, match="Tensorrt"):
        session = ort.InferenceSession(CONTENT, None, ["TensorrtExecutionProvider", CUDA], [{}, {"gpu_mem_limit": 9}])
    assert (session.get_providers(), session.model.target.gpu) == ([CUDA, CPU], gpu.gpu)
    assert session.get_provider_options() == {CUDA: {"device_id": "0", "gpu_mem_limit": "9"}, CPU: {}}
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        ort.InferenceSession(CONTENT, providers=[(CUDA, {"device_id": 1})])


def test_a_session_moves_between_the_devices(gpu, tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    for session in map(ort.InferenceSession, (path, CONTENT)):
        for providers in ([CUDA, CPU], [CPU]):
            session.set_providers(providers)
            assert session.get_providers() == providers
            np.testing.assert_array_equal(session.run(None, {"x": X, "w": W}), [X + W, -W])
    with pytest.raises(InputError, match="open a new one"):
        ort.InferenceSession(MODEL).set_providers([CUDA])


def test_a_session_frees_the_gpus_memory_as_soon_as_it_is_deleted():
    with simulated() as driver:
        session = ort.InferenceSession(CONTENT, providers=[CUDA])
        session.run(None, {"x": X, "w": W})
        gc.disable()
        try:
            del session
            assert not driver.blocks
        finally:
            gc.enable()


def test_a_run_waits_for_the_stream_that_was_given_last(monkeypatch):
    waits = []
    monkeypatch.setattr(Driver, "_cuStreamSynchronize", lambda _, stream: waits.append(int(stream)))
    with simulated():
        session = ort.InferenceSession(CONTENT, providers=[(CUDA, {"user_compute_stream": 1001})])
        session.run(None, {"x": X, "w": W})
        session.set_providers([(CUDA, {"user_compute_stream": 1002})])
        session.run(None, {"x": X, "w": W})
    assert [stream for stream in waits if stream > 1000] == [1001, 1002]


def test_a_run_gives_arrays_on_the_host_wherever_its_inputs_are(gpu):
    session = ort.InferenceSession(CONTENT, providers=[CUDA])
    for x, w in [(X, W), (floats(5, 3), floats(5, 3, seed=1)), (X, W[:1])]:  # the last needs a second build
        (y,) = session.run(["y"], {"x": on_gpu(x), "w": ort.OrtValue.ortvalue_from_numpy(w)})
        assert type(y) is np.ndarray
        np.testing.assert_array_equal(y, x + w)


def test_a_model_that_is_compiled_for_its_inputs_takes_them_on_the_gpu(gpu):
    proto = model("(float[2, 3] x, int64[1] axes) => (float[?, ?] y) { y = ReduceMax(x, axes) }")
    session = ort.InferenceSession(proto, providers=[CUDA])
    for axis in (0, 1):
        (y,) = session.run(None, {"x": on_gpu(X), "axes": on_gpu(np.array([axis]))})
        np.testing.assert_array_equal(y, X.max(axis, keepdims=True))


def test_values_on_the_gpu_are_copies_that_can_be_shared(gpu):
    value, zeros = on_gpu(X.T), ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, "cuda")
    assert (value.device_name(), value.shape(), value.data_type()) == ("cuda", [3, 2], "tensor(float)")
    assert value.tensor_size_in_bytes() == X.nbytes
    alias = ort.OrtValue.from_dlpack(value)
    zeros.update_inplace(value)
    value.update_inplace(W.T)
    assert alias.data_ptr() == value.data_ptr()
    np.testing.assert_array_equal([zeros.numpy(), alias.numpy()], [X.T, W.T])
    with pytest.raises(InputError, match="cannot replace"):
        value.update_inplace(W)


@pytest.mark.parametrize("input_device", ["cpu", "cuda"])
def test_each_bound_output_lands_on_its_device(gpu, input_device):
    session = ort.InferenceSession(CONTENT, providers=[CUDA])
    binding = session.io_binding()
    binding.bind_cpu_input("w", W)
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X, input_device))
    binding.bind_output("z", "cuda")
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert [y.device_name() for y in binding.get_outputs()] == ["cuda", "cpu"]
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-W, X + W])


def test_a_buffer_that_is_bound_by_address_may_be_input_and_output(gpu):
    session, total, z = ort.InferenceSession(CONTENT, providers=[CUDA]), on_gpu(X), np.zeros_like(W)
    binding = session.io_binding()
    binding.bind_cpu_input("w", W)
    binding.bind_input("x", "cuda", 0, np.float32, (2, 3), total.data_ptr())
    binding.bind_output("y", "cuda", 0, onnx.TensorProto.FLOAT, (2, 3), total.data_ptr())
    binding.bind_output("z", "cpu", 0, np.float32, (2, 3), z.ctypes.data)
    binding.synchronize_inputs()
    for _ in range(3):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal([total.numpy(), z], [X + W + W + W, -W])
    assert binding.get_outputs()[0].data_ptr() == total.data_ptr()
    with pytest.raises(InputError, match="not in the GPU's memory"):
        binding.bind_input("x", "cuda", 0, np.float32, (2, 3), X.ctypes.data)
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        binding.bind_output("y", "cuda", 1)


def test_a_decoder_shares_one_buffer_between_past_and_present(gpu):

    theirs, cache = onnxruntime.InferenceSession(decoder().SerializeToString()), caches(1, 0)
    session = ort.InferenceSession(decoder(), providers=[CUDA])
    binding = session.io_binding()
    binding.bind_output("logits")
    for name, room in caches(1, 8).items():
        binding.bind_ortvalue_input(name, buffer := on_gpu(room))
        binding.bind_ortvalue_output(name.replace("past", "present"), buffer)
    for feeds in steps([3, 1, 1]):
        for name, x in feeds.items():
            binding.bind_cpu_input(name, x)
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(binding.get_outputs()[0].numpy(), passing(theirs, cache, feeds), atol=1e-4)


def test_a_run_follows_the_users_stream(hardware):
    torch = pytest.importorskip("torch")
    stream, x, late = torch.cuda.Stream(), torch.zeros(2, 3, device="cuda"), torch.from_numpy(X).cuda()
    session = ort.InferenceSession(CONTENT, providers=[(CUDA, {"user_compute_stream": str(stream.cuda_stream)})])
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_ortvalue_input("w", ort.OrtValue.from_dlpack(torch.from_numpy(W).cuda()))
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        x.copy_(late)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(torch.from_dlpack(binding.get_outputs()[0]).cpu(), X + W)
