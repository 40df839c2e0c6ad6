"""What the kernels on a microkernel share: choosing it, and converting rows for one that needs that."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

from tensmith import sym
from tensmith.compute.regions import Region, Span, each_index
from tensmith.compute.view import Layout, View
from tensmith.dispatch.calibration import Quantized
from tensmith.dispatch.workload import Choice, Knob
from tensmith.dtypes import Array
from tensmith.kernels.base import C, Kernel, O, Operands, Problem, Scratch, read_config, spaced_rows
from tensmith.kernels.gemm.microkernels import Gemm, Microkernel, microkernel_named, microkernels_for
from tensmith.kernels.staging import RegionKernel
from tensmith.sym import Dim
from tensmith.target.description import CALIBRATED

Kind = type[Microkernel]

_WORTH_MEASURING = 1.05  # times the plain microkernel's estimate
_CACHED_SHARE = 8  # a tensor stays in L3 beside the weights and the other tensors if it takes one part in so many


def has_distant_output(problem: Problem[Any]) -> bool:
    """Whether its results may go as far as main memory. Those of 8-bit operands are usually stored in 8 bits too."""
    return not sym.at_most(problem.output.size * problem.inputs[0].dtype.size, problem.target.l3 // _CACHED_SHARE)


class OnMicrokernel(Kernel[O, C]):
    """A kernel whose knob `microkernel` names the one that runs its GEMM. Each of those has its own default config."""

    @classmethod
    def gemm(cls, problem: Problem[O]) -> Gemm:
        raise NotImplementedError

    @classmethod
    def default_for(cls, problem: Problem[O], kind: Kind) -> C:
        raise NotImplementedError

    @classmethod
    def microkernels(cls, problem: Problem[O]) -> list[Kind]:
        """Those that it can run on, the plain one first."""
        return microkernels_for(cls.gemm(problem))

    @classmethod
    def default(cls, problem: Problem[O]) -> C:
        gemm = cls.gemm(problem)
        configs = [cls.default_for(problem, kind) for kind in cls.microkernels(problem) if kind.may_be_default(gemm)]
        return min(configs, key=partial(cls.cycles, problem))

    @classmethod
    def configured(cls, problem: Problem[O], choice: Choice) -> Self:
        kind = microkernel_named(choice.config.get("microkernel", Microkernel.name), cls.microkernels(problem))
        return cls(problem, read_config(choice, cls.default_for(problem, kind)))


class GemmKernel(RegionKernel[O, C], OnMicrokernel[O, C]):
    """Its config has the knobs `microkernel`, `rows`, `vectors`, `unroll` and `prefetch_output`."""

    micro: Microkernel

    @classmethod
    def alternatives(cls, problem: Problem[O]) -> list[Mapping[str, Knob]]:
        """The plain microkernel always is one, and so is a lower precision that may gain, since it was asked for."""
        kinds = (x for x in cls.microkernels(problem) if x.precision == cls.precision or x.may_gain(cls.gemm(problem)))
        configs: dict[Kind, Any] = {kind: cls.default_for(problem, kind) for kind in kinds}
        limit = _WORTH_MEASURING * cls.cycles(problem, next(iter(configs.values())))
        return [
            asdict(config)
            for kind, config in configs.items()
            if kind.precision != cls.precision or cls.cycles(problem, config) <= limit
        ]

    def quantized_packing(self) -> Callable[[Quantized], Array] | None:
        return self.micro.pack_quantized if self.precision in CALIBRATED else None

    def packing_key(self) -> Hashable:
        return self.micro.name, self.micro.width, self.micro.block

    def prefetches_output(self) -> bool:
        config: Any = self.config
        return bool(config.prefetch_output)

    def _set_microkernel(self, depth: Dim, block: int) -> None:
        config: Any = self.config
        kind = microkernel_named(config.microkernel, self.microkernels(self.problem))
        self.micro = kind.for_gemm(self.gemm(self.problem), config.rows, config.vectors, depth, block, config.unroll)
        self.precision = kind.precision

    def _converted(
        self, needed: Region, source: View, axis: int, steps: Sequence[int], operands: Operands, scratch: Scratch
    ) -> View:
        """A region's rows, which lie along `axis`, as the microkernel wants them. Only every `steps`-th one is read.

        They are converted into scratch, once for all of a thread's tasks that share them.
        """
        micro = self.micro
        most = tuple(micro.row_size if i == axis else span.most for i, span in enumerate(needed))
        layout = spaced_rows(Layout((*(i for i in range(len(most)) if i != axis), axis)), most, micro.dot.left)
        rows = scratch.view(layout, micro.dot.left, most).placed_at(tuple(span.start for span in needed), source.shape)
        counts = [1 if i == axis else sym.ceil_div(span.size, steps[i]) for i, span in enumerate(needed)]
        convert = micro.converter(operands.packed[1], scratch, operands.scale, needed[0].start)
        held = scratch.unless_region_held(needed)
        with held, each_index(list(map(Span.whole, counts))) as numbers:
            index = [span.start + n * step for span, n, step in zip(needed, numbers, steps, strict=True)]
            convert(source.at(*index), rows.at(*index))
        return rows
