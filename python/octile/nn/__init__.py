"""Layers whose products run in block-scaled FP8, for training and for inference."""

from octile.nn._experts import Experts
from octile.nn._layers import GroupedLinear, Linear
from octile.nn._pretrained import from_pretrained

__all__ = ["Experts", "GroupedLinear", "Linear", "from_pretrained"]
