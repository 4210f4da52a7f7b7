"""Quantized weights: their formats, their configs and their matmuls."""
