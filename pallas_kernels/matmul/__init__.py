"""Matmul (GEMM) kernels, for quantized weights and for MoE."""
