"""The kernels of a trained indexer: its scores, and an exact top-k of them."""
