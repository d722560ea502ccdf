"""Layers whose products run in block-scaled FP8, for training and for inference."""

from octile.nn._layers import GroupedLinear, Linear

__all__ = ["GroupedLinear", "Linear"]
