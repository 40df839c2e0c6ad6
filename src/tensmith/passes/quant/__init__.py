"""Rewrites that run quantized models on their integers, and keep quantized weights in their few bits."""
