"""Layers whose products run in block-scaled FP8, for training and for inference."""

from octile.nn._convert import convert
from octile.nn._experts import Experts
from octile.nn._gated.mlp import GatedMLP
from octile.nn._linear import GroupedLinear, Linear
from octile.nn._parallel.shard import shard_experts
from octile.nn._pretrained import from_pretrained
from octile.nn._training.fsdp import gather_in_fp8
from octile.nn._training.recipe import Recipe
from octile.nn._training.scope import quantize_weights_once
from octile.nn._weights.weight import Fp8Weight

__all__ = [
    "Experts",
    "Fp8Weight",
    "GatedMLP",
    "GroupedLinear",
    "Linear",
    "Recipe",
    "convert",
    "from_pretrained",
    "gather_in_fp8",
    "quantize_weights_once",
    "shard_experts",
]
