"""The host's side of the KV cache: page pools, page tables and prefix caching."""
