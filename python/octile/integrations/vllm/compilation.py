"""Adds the fusion pass to vLLM's compiler, and keeps graphs with Octile apart in its cache."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch.fx import Graph
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

import octile
from octile.integrations.vllm import fusion

_CACHE_FACTOR = "OCTILE_GRAPHS"


@functools.cache
def _fingerprint() -> str:
    digest = hashlib.sha256(octile.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def enable() -> None:
    """Called once a layer is Octile's. Until then, vLLM compiles and caches just as it would.

    vLLM finds a cached graph by its settings and variables, without tracing. It would otherwise
    run a graph from before Octile was installed, or one with Octile's ops after it was removed.
    """
    envs.environment_variables[_CACHE_FACTOR] = _fingerprint


class FusionPass(InductorPass):  # type: ignore[misc]
    def __init__(self, norms: bool, activations: bool) -> None:
        self._norms, self._activations = norms, activations

    def __call__(self, graph: Graph) -> None:
        if self._norms:
            fusion.fuse_norms(graph)
        if self._activations:
            fusion.fuse_activations(graph)

    def uuid(self) -> str:
        return f"{_fingerprint()} {self._norms} {self._activations}"


def install() -> None:
    configure = PostGradPassManager.configure

    @functools.wraps(configure)
    def configure_with_octile(manager: Any, config: Any) -> None:
        configure(manager, config)
        if _CACHE_FACTOR in envs.environment_variables:
            # Last, so that vLLM may first fuse a norm with an all-reduce.
            wanted = config.compilation_config.pass_config
            manager.add(FusionPass(bool(wanted.fuse_norm_quant), bool(wanted.fuse_act_quant)))

    PostGradPassManager.configure = configure_with_octile
