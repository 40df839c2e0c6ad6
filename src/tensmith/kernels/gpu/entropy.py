"""A key for random numbers. A kernel cannot ask the operating system, so it reads the time and the cycle counter."""

from collections.abc import Iterator

from tensmith.dtypes import uint64
from tensmith.kernels.base import Launch, NoKnobs, Operands, Scratch
from tensmith.kernels.gpu.base import GpuKernel
from tensmith.kernels.special.entropy import EntropyKernel
from tensmith.loops.builder import call
from tensmith.ops.randomness import Entropy
from tensmith.sym import Dim


class ClockEntropy(GpuKernel[Entropy, NoKnobs]):
    name, runs = EntropyKernel.name, Entropy

    def launches(self, operands: Operands) -> Iterator[Launch]:
        def draw(task: Dim, scratch: Scratch) -> None:
            time, cycles = (call(f"llvm.read{name}counter", result=uint64) for name in ("steady", "cycle"))
            operands.outputs[0].at().store(time ^ cycles << 32 ^ cycles >> 32)

        yield Launch(1, draw)
