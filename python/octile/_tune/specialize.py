"""Tries a kernel that was compiled for a product's plan and sizes."""

import warnings

import torch

from octile._runtime import tuning
from octile._runtime.planner import Plan
from octile._tune.search import Product, rematch


def speedup_from(cubin: bytes, product: Product, plan: Plan) -> float:
    """Saves the kernel if it gives the same bits as the plan's own, sooner. Otherwise returns 1."""
    expected, general = product.bits(plan), product.batch(plan)
    with tuning.forced_kernel(cubin):
        if not torch.equal(product.bits(plan), expected):
            warnings.warn(
                f"tune: specializing {plan!r} changed a result; please report this", stacklevel=1
            )
            return 1
        specialized = product.batch(plan)  # its graph keeps the kernel
    general_us, us = rematch(general, specialized)
    if us < general_us:
        product.save(plan, cubin)
    return general_us / us
