"""Split-KV decode: the kernel for fp8 and MLA caches, and the merge of the splits."""
