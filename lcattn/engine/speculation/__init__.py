"""Speculative decoding: the proposers of drafts, and the choice among them."""
