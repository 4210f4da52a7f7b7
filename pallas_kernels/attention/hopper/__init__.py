"""The kernels for Hopper GPUs, on `wgmma` and TMA."""
