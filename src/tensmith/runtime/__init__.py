"""Loading, calling and timing compiled models."""
