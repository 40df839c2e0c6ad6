import numpy as np
import pytest
from torch_models import Function, assert_matches, randn, torch

import tensmith as ts

nn, Dim = torch.nn, torch.export.Dim


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.layer = nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.register_buffer("positions", randn(12, 8), persistent=False)

    def forward(self, ids, mask, double=False):
        hidden = self.layer(self.words(ids) + self.positions[: ids.shape[1]], src_key_padding_mask=mask)
        return {"hidden": hidden * (1 + double), "first": hidden[:, 0]}


def tokens(batch, length):
    return torch.arange(batch * length).reshape(batch, length) % 20, (torch.arange(length) > 5).repeat(batch, 1)


def test_a_module_keeps_its_names_and_the_axes_that_shapes_leaves_open():
    module, (ids, mask) = Encoder().eval(), tokens(1, 4)
    shapes = dict.fromkeys(["ids", "mask"], ("batch", "length"))
    model = ts.compile(module, shapes, example_inputs={"ids": ids.numpy(), "mask": mask, "double": True})
    assert [(x.name, x.shape) for x in model.inputs] == list(shapes.items())
    assert [y.name for y in model.outputs] == ["hidden", "first"]
    for size in [(1, 1), (3, 9)]:
        assert_matches(model, lambda *inputs: module(*inputs, True), *tokens(*size))
    with pytest.raises(ts.InputError):
        model(*tokens(1, 13))


def test_a_saved_program_keeps_its_derived_sizes_and_their_ranges(tmp_path):
    module, half = Function(lambda x, y: x.reshape(-1, 2, 3).sum(1) + y[1:]), Dim("half", max=10)
    program = torch.export.export(module, (randn(8, 3), randn(5, 3)), dynamic_shapes=[({0: 2 * half}, {0: half + 1})])
    torch.export.save(program, tmp_path / "model.pt2")
    model = ts.compile(tmp_path / "model.pt2")
    assert_matches(model, module, randn(14, 3), randn(8, 3))
    for rows in [(15, 8), (14, 9), (22, 12)]:
        with pytest.raises(ts.InputError):
            model(*(randn(n, 3) for n in rows))


@pytest.mark.parametrize("kept", [0.5, 1])
def test_a_program_that_is_written_to_while_it_is_read_is_refused(tmp_path, monkeypatch, kept):
    def load_after_a_change(file):
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
        return load(file)

    load, path = torch.export.load, tmp_path / "model.pt2"
    torch.export.save(torch.export.export(nn.Linear(3, 2), (randn(3),)), path)
    monkeypatch.setattr(torch.export, "load", load_after_a_change)
    with pytest.raises(ts.ModelError, match="changed while it was being read"):
        ts.compile(path)


@pytest.mark.parametrize("saved", [False, True])
def test_sizes_that_would_take_another_branch_are_refused(tmp_path, saved):
    module = Function(lambda x: x + 1 if x.shape[0] % 2 else x - 1)
    program = torch.export.export(module, (randn(5),), dynamic_shapes=[({0: Dim.AUTO},)])
    torch.export.save(program, tmp_path / "model.pt2")
    model = ts.compile(str(tmp_path / "model.pt2") if saved else program)
    assert_matches(model, module, randn(9))
    with pytest.raises(ts.InputError, match="traced the model for"):
        model(randn(8))


def test_images_of_any_size():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Upsample(scale_factor=1.5)]
    module = nn.Sequential(*layers).eval()
    model = ts.compile(module, {"input": (None, 3, None, None)}, example_inputs=randn(1, 3, 16, 16))
    assert_matches(model, module, randn(2, 3, 11, 23))


def test_control_flow_and_sizes_that_depend_on_the_data():
    def function(x, count):
        torch._check(count.item() >= 2)
        return torch.cond(x.sum() > 0, torch.sin, torch.neg, (x,)), torch.arange(count.item()), x * x[0].item()

    module = Function(function)
    model = ts.compile(module, example_inputs=(randn(4), torch.tensor(3)))
    assert_matches(model, module, randn(4).abs(), torch.tensor(5))
    assert_matches(model, module, -randn(4).abs(), torch.tensor(2))
    with pytest.raises(ts.TensmithError, match="assert"):
        model(randn(4), torch.tensor(1))


def test_bfloat16_tensors_pass_and_gradients_are_not_dropped():
    x = randn(5).bfloat16()
    model = ts.compile(nn.ReLU(), example_inputs=x)
    np.testing.assert_array_equal(model(x).astype(np.float32), x.relu().float())
    with pytest.raises(ts.InputError, match="detach"):
        model(x.requires_grad_())


@pytest.mark.parametrize(
    ("module", "examples", "problem"),
    [
        (Function(lambda x: x.lgamma() + x.digamma()), randn(3), r"aten.lgamma.*aten.digamma"),
        (nn.Dropout(), randn(3), r"call \.eval\(\)"),
        (nn.BatchNorm1d(3), randn(2, 3), "changes running_mean"),
        (Function(lambda x: x.add_(1) * 2), randn(3), "never writes to its inputs"),
        (Function(lambda x: x if x.sum() > 0 else -x), randn(3), "cannot trace"),
        (nn.ReLU(), None, "example_inputs"),
        (nn.ReLU(), {"y": randn(3)}, "does not fit"),
        (torch.jit.ScriptModule(), randn(3), "TorchScript"),
        ("missing.pt2", None, "cannot read"),
    ],
)
def test_refusals_name_their_cause(module, examples, problem):
    with pytest.raises(ts.TensmithError, match=problem):
        ts.compile(module, example_inputs=examples)
