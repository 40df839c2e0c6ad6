"""The GEMM that every product runs on: microkernels, the macrokernel that blocks them for the caches, and matmul."""
