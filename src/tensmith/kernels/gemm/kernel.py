"""What the kernels on a microkernel share: choosing it, and converting rows for one that needs that."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

from tensmith import sym
from tensmith.compute.regions import Region, Span, each_index
from tensmith.compute.view import Layout, View
from tensmith.dispatch.workload import Choice, Knob
from tensmith.kernels.base import C, O, Operands, Problem, Scratch, read_config, require, spaced_rows
from tensmith.kernels.gemm.microkernels import MICROKERNELS, Gemm, Microkernel
from tensmith.kernels.staging import RegionKernel
from tensmith.sym import Dim

Kind = type[Microkernel]


class GemmKernel(RegionKernel[O, C]):
    """Its config has the knobs `microkernel`, `rows`, `vectors` and `unroll`."""

    micro: Microkernel

    @classmethod
    def gemm(cls, problem: Problem[O]) -> Gemm:
        raise NotImplementedError

    @classmethod
    def default_for(cls, problem: Problem[O], kind: Kind) -> C:
        raise NotImplementedError

    @classmethod
    def relative_cycles(cls, problem: Problem[O], kind: Kind) -> float:
        """The estimate for `default_for`, over that for a direct product on the plain microkernel."""
        raise NotImplementedError

    @classmethod
    def microkernels(cls, problem: Problem[O]) -> list[Kind]:
        """Those that it can run on, the plain one first."""
        gemm = cls.gemm(problem)
        return [kind for kind in MICROKERNELS if kind.accepts(gemm)]

    @classmethod
    def fastest(cls, problem: Problem[O]) -> tuple[float, Kind]:
        """The default microkernel, after its relative cycles with the margin by which it has to win."""
        gemm = cls.gemm(problem)
        kinds = (kind for kind in cls.microkernels(problem) if kind.may_be_default(gemm))
        return min(((cls.relative_cycles(problem, x) / x.pays_below, x) for x in kinds), key=lambda pair: pair[0])

    @classmethod
    def default(cls, problem: Problem[O]) -> C:
        return cls.default_for(problem, cls.fastest(problem)[1])

    @classmethod
    def alternatives(cls, problem: Problem[O]) -> list[Mapping[str, Knob]]:
        gemm = cls.gemm(problem)

        def competes(kind: Kind) -> bool:
            """A lower precision always does, since it was asked for."""
            limit = 1 if kind.may_be_default(gemm) else kind.pays_below
            return kind is Microkernel or kind.precision != cls.precision or cls.relative_cycles(problem, kind) < limit

        configs: list[Any] = [cls.default_for(problem, kind) for kind in filter(competes, cls.microkernels(problem))]
        return list(map(asdict, configs))

    @classmethod
    def configured(cls, problem: Problem[O], choice: Choice) -> Self:
        return cls(problem, read_config(choice, cls.default_for(problem, Microkernel)))

    def _set_microkernel(self, depth: Dim, block: int) -> None:
        config: Any = self.config
        kinds = {kind.name: kind for kind in self.microkernels(self.problem)}
        require(config.microkernel in kinds, f"the microkernel is one of {list(kinds)}, not {config.microkernel!r}")
        kind, gemm = kinds[config.microkernel], self.gemm(self.problem)
        tile, block = (config.rows, config.vectors), kind.accurate_block(gemm, block)
        self.micro = kind(self.target, kind.dot_for(gemm), *tile, depth, block, config.unroll)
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
        convert = micro.converter(operands, needed[0].start, scratch)
        held = scratch.unless_region_held(needed)
        with held, each_index(list(map(Span.whole, counts))) as numbers:
            index = [span.start + n * step for span, n, step in zip(needed, numbers, steps, strict=True)]
            convert(source.at(*index), rows.at(*index))
        return rows
