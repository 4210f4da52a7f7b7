"""Pallas Mosaic GPU kernels, and the tile plan that they walk. Internal."""

if __name__ != "lcattn.pallas_kernels":  # A second name would load every class twice.
    raise ImportError(f"import this package as lcattn.pallas_kernels, not as {__name__}")
