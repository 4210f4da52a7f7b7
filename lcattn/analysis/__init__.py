"""Measures patterns, positions and models."""
