"""Convolution and pooling: direct, by Winograd's algorithm, depthwise, and for groups or outputs too few for a GEMM."""
