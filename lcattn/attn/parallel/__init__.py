"""Attention on several devices: context parallelism, ring attention and `shard_map` rules."""
