"""Layers whose products run in block-scaled FP8, for training and for inference."""

from octile.nn._layers import GroupedLinear, Linear
from octile.nn._pretrained import from_pretrained

__all__ = ["GroupedLinear", "Linear", "from_pretrained"]
