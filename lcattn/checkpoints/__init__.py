"""Finds a model's files and reads them. Internal."""
