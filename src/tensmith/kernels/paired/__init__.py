"""The float32 products with a third fewer multiplications, where adders work beside the multipliers."""

from tensmith.kernels.paired.kernels import PairedConv, PairedMatmul

__all__ = ["PairedConv", "PairedMatmul"]
