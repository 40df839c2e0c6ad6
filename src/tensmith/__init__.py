"""Tensmith: an auto-tuning compiler for neural networks."""
