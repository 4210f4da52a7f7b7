"""Turns one attention call's selection of keys into the tile plan that a back end walks."""
