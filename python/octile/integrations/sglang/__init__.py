"""Octile in place of SGLang's default kernels for block-FP8 linear layers and experts.

It wraps the functions that SGLang chose, and passes on each call that it cannot serve. SGLang's
models test which function a layer has before they fuse anything into it, and still find theirs.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from octile.integrations._device import device_refusal
from octile.integrations._ledger import EXPERTS, LINEAR, Ledger
from octile.integrations.sglang import experts, linear


def install() -> None:
    if device_refusal() is None:
        linear.install()
        experts.install()


def report(runner: Any) -> str | None:
    ledger = Ledger("SGLang")
    for layer in runner.model.modules():
        part, kind = (experts, EXPERTS) if isinstance(layer, FusedMoE) else (linear, LINEAR)
        weight = getattr(layer, "w2_weight" if part is experts else "weight", None)
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        is_fp8 = getattr(weight, "dtype", None) == torch.float8_e4m3fn
        if not is_fp8 or not getattr(method, "weight_block_size", None):
            continue
        if refusal := device_refusal() or part.refusal_of(layer, method):
            ledger.leave(kind, refusal)
        else:
            ledger.take(kind)
    return ledger.close()
