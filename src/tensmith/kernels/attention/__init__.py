"""Fused attention: flash attention for many queries, and flash decoding for few."""
