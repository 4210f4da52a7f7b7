"""The model families that lcattn registers, a file for each."""
