"""Compares what Tensmith makes of PyTorch code with what PyTorch gives."""

import pytest

import tensmith as ts

torch = pytest.importorskip("torch")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def compiled(function, **options):
    return torch.compile(function, backend="tensmith", **options)


def assert_matches(model, module, *inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    results = model.run({spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)})
    for spec, result, wanted in zip(model.outputs, results, expected, strict=True):
        torch.testing.assert_close(
            torch.from_numpy(result), wanted, rtol=1e-4, atol=1e-5, equal_nan=True, msg=f"{spec.name}: {{}}".format
        )


def check(function, *inputs):
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    assert_matches(ts.compile(module.eval(), example_inputs=inputs), module, *inputs)
