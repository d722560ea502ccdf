"""Octile as vLLM's kernels for block-FP8 linear layers and experts."""

import inspect
from typing import Any

from octile.integrations._ledger import LINEAR
from octile.integrations.vllm import activations, compilation, experts, linear, selection
from octile.integrations.vllm.settings import ledger

for _kernel in (linear.OctileLinearKernel, experts.OctileExperts):
    if inspect.isabstract(_kernel):
        raise TypeError(f"{_kernel.__name__} lacks {sorted(_kernel.__abstractmethods__)}")


def install() -> None:
    linear.install()
    activations.install()
    selection.install()
    compilation.install()


def report(worker: Any) -> str | None:
    # With that flag, vLLM never asks Octile's kernel.
    config = worker.vllm_config
    chosen = config.kernel_config.linear_backend
    if chosen != "auto" and getattr(config.quant_config, "weight_block_size", None):
        ledger.leave(LINEAR, f"--linear-backend is {chosen}")
    return ledger.close()
