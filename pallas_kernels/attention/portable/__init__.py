"""Kernels on `mma.sync`, which every NVIDIA card has had since Ampere."""
