"""Octile as vLLM's kernels for block-FP8 linear layers and experts."""

import inspect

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


def report(worker: object) -> str | None:
    return ledger.close()
