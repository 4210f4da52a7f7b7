"""Paged attention: what a layer caches, and how a step writes and reads it."""
