"""The microkernels that a config's `microkernel` knob may name."""

from tensmith.kernels.gemm.microkernels.base import Gemm, Microkernel
from tensmith.kernels.gemm.microkernels.bfloat16 import Bfloat16Microkernel
from tensmith.kernels.gemm.microkernels.half_vector import HalfVectorMicrokernel
from tensmith.kernels.gemm.microkernels.int16 import Int16Microkernel
from tensmith.kernels.gemm.microkernels.paired import PairedMicrokernel

MICROKERNELS: list[type[Microkernel]] = [
    Microkernel,
    HalfVectorMicrokernel,
    PairedMicrokernel,
    Int16Microkernel,
    Bfloat16Microkernel,
]

__all__ = ["MICROKERNELS", "Gemm", "Microkernel"]
