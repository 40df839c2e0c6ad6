"""Calling, timing, saving and tuning a model on a GPU."""

import copy
import gc
import json
import multiprocessing
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import small_models
from graphs import conv, traced
from onnx_text import floats
from simulated_gpu import Driver, simulated

import tensmith as ts
from tensmith import autotune, compiler, ops, te
from tensmith.autotune.measure import open_measurer
from tensmith.dtypes import float32, int64
from tensmith.errors import InputError, RunError, TargetError
from tensmith.runtime import saved
from tensmith.runtime.gpu import arrays, foreign
from tensmith.runtime.gpu.arrays import DeviceArray
from tensmith.runtime.gpu.arrays import to_device as on_gpu
from tensmith.runtime.gpu.context import GpuContext
from tensmith.runtime.gpu.launches import Launches
from tensmith.target import cuda_driver

FORMAT_1_BUILDS = Path(__file__).parents[1] / "runtime" / "format1_builds.tsm"


def classifier(target):
    return ts.compile(small_models.classifier(), {"x": (5, 16)}, target=target)


class Foreign:
    """Another library's tensor. It describes an array on the GPU, but with these fields of DLPack's."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack_device__(self):
        return self.fields.get("device_type", 2), self.fields.get("device_id", 0)

    def __dlpack__(self, stream):
        tensor = arrays._tensor_in(capsule := self.array.__dlpack__(stream=stream))
        for name, value in self.fields.items():
            setattr(tensor, name, value)
        return capsule


def assert_classifies(results, x):
    np.testing.assert_allclose([np.asarray(y) for y in results], small_models.classify(x), atol=1e-5)


def test_outputs_are_new_and_lie_where_the_inputs_do(gpu):
    model, inputs = classifier(gpu), [floats(5, 16, seed=seed) for seed in range(4)]
    results = [model(on_gpu(x) if number % 2 else x) for number, x in enumerate(inputs)]
    assert [type(outputs[0]) for outputs in results] == [np.ndarray, DeviceArray] * 2
    for outputs, x in zip(results, inputs, strict=True):
        assert_classifies(outputs, x)


def test_an_output_that_the_collector_finds_in_a_cycle_leaves_memory_that_still_exists():
    with simulated() as driver:
        model, x = classifier("cuda"), floats(5, 16)
        cycle = model(on_gpu(x))
        cycle.append(cycle)
        del cycle
        gc.collect()
        (spare,) = model.executable._recyclers[0]._spare
        assert spare.address in driver.blocks
        assert_classifies(model(on_gpu(x)), x)


def test_an_output_has_no_copy_that_a_later_run_would_overwrite(gpu):
    with pytest.raises(TypeError, match=r"numpy\(\) copies it"):
        copy.copy(classifier(gpu)(on_gpu(floats(5, 16)))[0])


@pytest.mark.parametrize(("stream", "reused"), [(None, True), (1, True), (0x7000, False), (-1, False)])
def test_an_outputs_memory_serves_again_only_after_the_stream_that_took_it(stream, reused):
    with simulated() as driver:
        model, x = classifier("cuda"), on_gpu(floats(5, 16))

        def taken():
            (y := model(x)[0]).__dlpack__(stream=stream)
            return y.address

        assert (taken() == taken()) == reused
        before = len(driver.blocks)
        for _ in range(20):
            taken()
        assert len(driver.blocks) < before + 4


def test_out_may_be_on_either_side(gpu):
    x, out = floats(5, 16), [on_gpu(np.zeros((5, 8), np.float32)), np.zeros((8, 5), np.float32).T]
    results = classifier(gpu).run({"x": x}, out)
    assert results[0] is out[0] and results[1] is out[1]
    assert_classifies(out, x)


def test_arrays_need_no_alignment_and_no_whole_number_of_vectors(gpu):
    model = ts.compile(traced(lambda x: ops.add(x, x), x=((4101,), ts.dtypes.int8)), target=gpu)
    x = np.random.default_rng(0).integers(-60, 60, 4104, np.int8)
    given, room = on_gpu(x), on_gpu(np.zeros_like(x))
    out = DeviceArray(room._memory, room.shape, ts.dtypes.int8)
    given.address, out.address, given.shape, out.shape = given.address + 3, out.address + 1, (4101,), (4101,)
    model.run({"x": given}, out)
    np.testing.assert_array_equal(room, [0, *(2 * x[3:]), 0, 0])
    np.testing.assert_array_equal(model(x[3:]), 2 * x[3:])


def test_inputs_that_do_not_fit_are_refused(gpu):
    model = classifier(gpu)
    for x, reason in [(floats(4, 16), r"takes \(5, 16\)"), (floats(5, 16).astype(np.float64), "float64")]:
        for given in (x, on_gpu(x)):
            with pytest.raises(InputError, match=reason):
                model(given)
    with pytest.raises(InputError, match="out= for 'scores' has shape"):
        model.run({"x": floats(5, 16)}, {"scores": on_gpu(floats(5, 7))})


def test_managed_memory_is_read_on_the_gpu(gpu):
    results = classifier(gpu)(Foreign(on_gpu(x := floats(5, 16)), device_type=13))
    assert type(results[0]) is DeviceArray
    assert_classifies(results, x)


def test_tensors_that_the_gpu_cannot_read_are_refused(gpu):
    class Nowhere:
        def __dlpack__(self, **options):
            raise BufferError("it is on no device")

        __dlpack_device__ = __dlpack__

    model, x = classifier(gpu), on_gpu(floats(5, 16))
    cases = {"no memory": Foreign(x, data=0), "on GPU 1": Foreign(x, device_id=1), "on no device": Nowhere()}
    for reason, given in cases.items():
        with pytest.raises(InputError, match=reason):
            model(given)


def test_outputs_may_not_share_memory(gpu):
    for both in (floats(5, 8), on_gpu(floats(5, 8))):
        with pytest.raises(InputError, match="shares memory"):
            classifier(gpu).run({"x": floats(5, 16)}, [both, both])


def test_a_bad_index_is_an_error_and_the_next_run_is_right(gpu):
    model = ts.compile(small_models.lookup(), {"index": (300,)}, target=gpu)
    for bad in (4, -5, 2**50):
        with pytest.raises(RunError, match=r"an index is out of range.*index"):
            model(np.where(np.arange(300) == 170, bad, 1))
    np.testing.assert_array_equal(model(np.full(300, -1)), np.full(300, 30))


def test_a_failed_run_that_is_interrupted_does_not_fail_the_next(gpu, monkeypatch):
    model, replay = ts.compile(small_models.lookup(), {"index": (3,)}, target=gpu), GpuContext._replay

    def interrupted(*arguments):
        replay(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GpuContext, "_replay", interrupted)
        model(np.array([0, 9, 1]))
    np.testing.assert_array_equal(model(np.array([0, 2, 1])), [0, 20, 10])


def test_timing_that_is_interrupted_leaves_no_launch_in_flight(monkeypatch):
    in_flight = []

    def launch(*_):
        in_flight.append(True)
        if len(in_flight) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Driver, "_cuGraphLaunch", launch)
    monkeypatch.setattr(Driver, "_cuStreamSynchronize", lambda *_: in_flight.clear())
    with simulated(), pytest.raises(KeyboardInterrupt):
        classifier("cuda").time_evaluator(number=10)()
    assert not in_flight


def test_kernels_after_a_failure_follow_no_index_that_it_left(gpu):
    def scattered(x, at):
        return ops.scatter_nd(x, at, ops.narrow(x, 0, 0, 3))

    model = ts.compile(traced(scattered, x=(5, 4), at=((3, 1), int64)), target=gpu)
    with pytest.raises(RunError, match="an index is out of range"):
        model(floats(5, 4), np.array([[0], [2**40], [1]]))
    np.testing.assert_array_equal(model(x := floats(5, 4), np.array([[4], [3], [2]])), x[[0, 1, 2, 1, 0]])


def test_a_saved_model_loads_and_runs(gpu, tmp_path):
    classifier(gpu).save(tmp_path / "m.tsm")
    loaded = ts.load(tmp_path / "m.tsm")
    assert loaded.target.gpu == gpu.gpu
    assert_classifies(loaded(x := floats(5, 16)), x)


def test_a_build_in_a_file_of_format_1_keeps_its_launches():
    build = saved.read(FORMAT_1_BUILDS)[1]
    old, (segment,) = json.loads(build.objects[0]), Launches.from_bytes(build.objects[0]).segments
    expected = [(x["function"], x["blocks"], x["arguments"]) for x in old["send"] + old["compute"] + old["receive"]]
    assert [(x.function, x.blocks, list(map(list, x.arguments))) for x in segment.launches] == expected


def test_a_build_in_a_file_of_format_1_runs(hardware):
    if hardware.gpu.capability < 90:
        pytest.skip("it is for sm_90")
    assert_classifies(ts.Model(saved.read(FORMAT_1_BUILDS)[1])(x := floats(5, 16)), x)


def test_every_driver_call_has_the_signature_of_cuda_bindings_and_all_memory_is_freed():
    """The stand-in checks each call that it gets. Here it gets all that the package makes."""
    with simulated() as driver:
        model, x = classifier("cuda"), on_gpu(floats(5, 16))
        model(x)[0].numpy()
        assert model.time_evaluator(number=4)().results == pytest.approx([2e-6])
        assert model.executable.kernel_times({"x": x}).tolist() == [pytest.approx([1e-6, 1e-6])]
        foreign.array_at(x.address, x.shape, float32)
        foreign.wait()
        del model, x
        gc.collect()
        assert not driver.blocks and not driver.live and driver.depth == 0
    source = "".join(path.read_text() for path in Path(ts.__file__).parent.rglob("*.py"))
    assert (
        set(re.findall(r"cuda\.(cu[A-Z][A-Za-z]+)", source))
        == driver.called
        == {x[1:] for x in vars(Driver) if "_cu" in x}
    )


def test_code_for_a_newer_gpu_is_refused():
    with simulated("sm_80"), pytest.raises(TargetError, match="its GPU is only sm_80"):
        classifier("sm_90")(floats(5, 16))


def test_a_driver_that_is_older_than_the_bindings_names_the_way_out():
    with simulated() as driver:
        driver.version, driver.CUDA_VERSION = 12040, 13000
        with pytest.raises(TargetError, match="cuda-bindings<13"):
            classifier("sm_80")(floats(5, 16))
        driver.CUDA_VERSION = 12090
        assert cuda_driver.present()


def test_a_forked_child_is_told_why_it_has_no_gpu(gpu):
    model, x = classifier(gpu), floats(5, 16)
    model(x)

    def refused():
        for each in (model, copy.copy(model)):  # the copy has yet to load
            with pytest.raises(TargetError, match="forked"):
                each(x)

    child = multiprocessing.get_context("fork").Process(target=refused, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_classifies(model(x), x)


def test_a_schedule_from_te_runs_with_shared_memory(gpu):
    x = te.placeholder((64, 40))
    y = te.compute((40, 64), lambda i, j: x[j, i] * 2)
    s = te.create_schedule(y.op)
    tile = s.cache_read(x, "shared", [y])
    block, _ = s[y].split(y.op.axis[0], factor=8)
    s[y].bind(block, te.thread_axis("blockIdx.x"))
    s[y].bind(y.op.axis[1], te.thread_axis("threadIdx.x"))
    s[tile].compute_at(s[y], block)
    s[tile].bind(s[tile].split(s[tile].fuse(*tile.op.axis), factor=64)[1], te.thread_axis("threadIdx.x"))
    given = floats(64, 40)
    np.testing.assert_array_equal(te.build(s, [x, y], target=gpu)(given), given.T * 2)


def test_threads_share_a_model(hardware):
    model, inputs = classifier(hardware), [floats(5, 16, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as threads:
        for results, x in zip(threads.map(model, inputs), inputs, strict=True):
            assert_classifies(results, x)


def test_a_device_wide_wait_in_another_thread_fails_neither_that_nor_a_call(hardware):
    ended, x = threading.Event(), floats(5, 16)

    def wait():
        with cuda_driver.Current() as cuda:
            while not ended.is_set():
                cuda_driver.checked(cuda.cuCtxSynchronize())

    with ThreadPoolExecutor(1) as threads:
        waiting, artifact = threads.submit(wait), classifier(hardware).artifact
        try:
            for _ in range(20):  # each builds its graph
                assert_classifies(ts.Model(artifact)(x), x)
        finally:
            ended.set()
        waiting.result()


def test_torch_tensors_pass_both_ways_in_stream_order(hardware):
    torch = pytest.importorskip("torch")
    model, x = classifier(hardware), floats(5, 16)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            given, late = torch.zeros(5, 16, device="cuda"), torch.from_numpy(x).cuda()
            torch.cuda._sleep(10**8)
            results = [torch.from_dlpack(y) for y in model(given.copy_(late))]
            model(given * 0)
            assert_classifies([y.cpu().numpy() for y in results], x)
    with pytest.raises(InputError, match="make it contiguous"):
        model(torch.zeros(16, 5, device="cuda").T)


def test_a_run_on_another_stream_spares_an_output_that_torch_has_yet_to_read(hardware):
    torch = pytest.importorskip("torch")
    model, inputs = classifier(hardware), [floats(5, 16, seed=seed) for seed in range(2)]
    first, second = (torch.from_numpy(x).cuda() for x in inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [torch.from_dlpack(y) for y in model(first)]
        copies = [torch.empty_like(y) for y in results]
        torch.cuda._sleep(10**8)
        copies[0].copy_(results[0]), copies[1].copy_(results[1])
    del results
    assert_classifies(model(second), inputs[1])
    torch.cuda.synchronize()
    assert_classifies([y.cpu().numpy() for y in copies], inputs[0])


def test_threads_share_a_model_on_streams_of_their_own(hardware):
    torch = pytest.importorskip("torch")
    model, inputs = classifier(hardware), [floats(5, 16, seed=seed) for seed in range(4)]

    def serve(x, stream):
        with torch.cuda.stream(stream):
            given = torch.from_numpy(x).cuda()
            copies = [[torch.from_dlpack(y).clone() for y in model(given)] for _ in range(50)]
            return [[y.cpu().numpy() for y in results] for results in copies]

    streams = [torch.cuda.Stream() for _ in inputs]
    with ThreadPoolExecutor(len(inputs)) as threads:
        for runs, x in zip(threads.map(serve, inputs, streams), inputs, strict=True):
            for results in runs:
                assert_classifies(results, x)


def test_a_profile_accounts_for_every_kernel(hardware):
    profile = classifier(hardware).profile(seconds=0.05)
    assert len(profile.kernels) == 2 and all(kernel.median_ms > 0 for kernel in profile.kernels)
    assert profile.peak_gflops > 0


def layer():
    return traced(lambda x: ops.relu(conv(x, 32)), x=(1, 16, 14, 14))


def test_tuning_logs_configs_that_rebuild_the_model(hardware, tmp_path):
    x, tuned = floats(1, 16, 14, 14), ts.tune(layer(), 12, tmp_path / "log.jsonl", target=hardware)
    rebuilt = ts.compile(layer(), target=hardware, records=tmp_path / "log.jsonl")
    assert rebuilt.artifact.objects == tuned.artifact.objects
    np.testing.assert_allclose(tuned(x), ts.compile(layer())(x), atol=1e-4)


def test_a_kernel_that_faults_costs_only_its_worker(hardware):
    (task,) = autotune.extract_from_program(layer(), target=hardware, ops=["conv"])
    faulty, sound = [choice for choice in task.config_space.neighbours(task.default) if task.steps(choice)][:2]

    def build(graph, plan):
        artifact = compiler.build(graph, plan)
        if all(group.choice != faulty for group in plan.groups()):
            return artifact
        launches = re.sub(rb'"weights", \d+', b'"number", 4096', artifact.objects[0])
        return replace(artifact, objects=(launches, *artifact.objects[1:]))

    option = autotune.measure_option(autotune.LocalBuilder(n_parallel=1, build_func=build))
    with open_measurer(option) as measurer:
        trials = measurer.measure(task, [faulty, sound])
    assert "ILLEGAL_ADDRESS" in trials[0].message and not trials[1].error
