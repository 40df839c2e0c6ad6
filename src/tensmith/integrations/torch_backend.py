"""The backend behind `torch.compile(module, backend="tensmith")`."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from tensmith import api
from tensmith.dtypes import Array, bfloat16
from tensmith.errors import UnsupportedError
from tensmith.frontends.torch.converters.shapes import memory_order
from tensmith.frontends.torch.importer import check_support, import_fx
from tensmith.frontends.torch.registry import decompositions
from tensmith.integrations.torch_weights import fingerprint
from tensmith.model import Model
from tensmith.ops.views import inverse
from tensmith.runtime.dlpack import from_dlpack

_MOST_CHANGES = 2  # a weight that changes more often is passed at each call, and no longer compiled in


def backend(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`options` are those of `tensmith.compile`, and Inductor's `mode` changes nothing.

    PyTorch calls this anew if the need for gradients changes.
    """
    api.check_options(options or {}, "the backend")
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    if devices := {str(x.device) for x in tensors} - {"cpu"}:
        raise UnsupportedError(f"the backend takes tensors on the CPU, not on {', '.join(sorted(devices))}")
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return _with_gradients(module)
    compilers = {"fw_compiler": _with_gradients, "inference_compiler": partial(_Compiled, options or {})}
    return aot_autograd(**compilers, decompositions=decompositions())(module, examples)


def _with_gradients(module: GraphModule, *_: Any) -> Callable[..., Any]:
    warnings.warn(
        "Tensmith compiles inference only, so PyTorch runs this call, which needs gradients. "
        "If it does not need them, make it under torch.inference_mode() or torch.no_grad().",
        stacklevel=2,
    )
    return module.forward  # type: ignore[no-any-return]


@dataclass
class _Build:
    """A model with one module's weights compiled in, and what those were: by their position among the arguments."""

    model: Model | None = None
    weights: dict[int, Hashable] = field(default_factory=dict)
    changes: Counter[int] = field(default_factory=Counter)


class _Compiled:
    """PyTorch passes weights as arguments, and uses one traced graph for all modules that are alike.

    It has also turned mutations into results, which it copies back itself.
    """

    _boxed_call = True  # the arguments come as one list

    def __init__(self, options: Mapping[str, Any], module: GraphModule, examples: Sequence[Any]) -> None:
        check_support(module)
        self._module, self._options = module, {"threads": torch.get_num_threads(), **options}
        self._positions = {node.name: i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        traced = TracingContext.get().fw_metadata
        self._weights = [
            i for i in traced.static_input_indices
            if i not in traced.mutated_inp_runtime_indices and all(isinstance(n, int) for n in examples[i].shape)
        ]  # fmt: skip
        self._results = module.graph.output_node().args[0]
        self._outputs = {node.name: node for node in self._results if isinstance(node, torch.fx.Node)}
        self._traced = {name: node.meta["val"] for name, node in self._outputs.items()}
        # Later code may rely on the strides that PyTorch would have given, so each result is computed in their order.
        orders = {name: memory_order(x) for name, x in self._traced.items() if isinstance(x, torch.Tensor)}
        self._orders = {name: order for name, order in orders.items() if order and order != sorted(order)}
        self._builds: dict[tuple[int, ...], _Build] = {}
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        with self._lock:
            model = self._model_for(arguments)
        arrays = model.run({spec.name: _feed(arguments[self._positions[spec.name]]) for spec in model.inputs})
        results = {name: self._result(name, array) for name, array in zip(self._outputs, arrays, strict=True)}
        return [results[x.name] if isinstance(x, torch.fx.Node) else x for x in self._results]

    def _model_for(self, arguments: list[Any]) -> Model:
        key = tuple([id(arguments[i]) for i in self._weights])
        if (build := self._builds.get(key)) is None:
            build = self._builds[key] = _Build()
            for i in self._weights:
                weakref.finalize(arguments[i], _forget, weakref.ref(self), key).atexit = False
        if changed := [i for i, before in build.weights.items() if fingerprint(arguments[i]) != before]:
            build.changes.update(changed)
            build.model = None
        if build.model is None:
            fixed = {i for i in self._weights if build.changes[i] <= _MOST_CHANGES}
            constants = {name: arguments[i] for name, i in self._positions.items() if i in fixed}
            graph = import_fx(self._module, constants, self._outputs, axis_orders=self._orders)
            build.model = api.compile(graph, **self._options)
            build.weights = {i: fingerprint(arguments[i]) for i in fixed}
        return build.model

    def _result(self, name: str, array: Array) -> Any:
        if not isinstance(self._traced[name], torch.Tensor):
            return bool(array) if isinstance(self._traced[name], torch.SymBool) else array.item()
        is_bfloat = array.dtype == bfloat16.numpy
        tensor = torch.from_numpy(array.view("int16")).view(torch.bfloat16) if is_bfloat else torch.from_numpy(array)
        return tensor.permute(inverse(self._orders[name])) if name in self._orders else tensor


def _feed(argument: Any) -> Any:
    return from_dlpack(argument.detach()) if isinstance(argument, torch.Tensor) else argument


def _forget(owner: weakref.ref[_Compiled], key: tuple[int, ...]) -> None:
    if compiled := owner():
        compiled._builds.pop(key, None)
