"""Finds the fastest configs for a model by measuring them."""

from tensmith.autotune.tuning import Progress, Tuning, tune_graph

__all__ = ["Progress", "Tuning", "tune_graph"]
