"""Predicts a device's memory, and sizes the cache to fit it."""
