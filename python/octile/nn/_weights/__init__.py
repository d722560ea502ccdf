"""FP8 weights as tensors: their format, how they are rounded, sharded and stored."""
