"""The attention kernels: prefill, split-KV decode, the backward pass, the LSE merge and probes."""
