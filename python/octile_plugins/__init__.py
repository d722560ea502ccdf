"""The entry points through which vLLM and SGLang find Octile.

An engine calls them in each of its processes. So this package stands apart from `octile`, which is
imported only where a model is loaded.
"""

from octile_plugins.engines import SGLANG, VLLM
from octile_plugins.loading import attach


def register_vllm() -> None:
    attach(VLLM)


def register_sglang() -> None:
    attach(SGLANG)
