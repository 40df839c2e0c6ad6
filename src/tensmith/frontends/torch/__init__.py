"""Imports PyTorch models. PyTorch decomposes them to its core operators, and a table maps those onto `ops`."""

from tensmith.frontends.torch.exported import import_torch

__all__ = ["import_torch"]
