"""Builds vLLM's own layers the way that its worker does, as one rank of any number."""

import contextlib
import json
import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import stand_in_gpu
from stand_in_gpu import DEVICE, IS_NEEDED

stand_in_gpu.install_for_vllm()

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import current_stream, set_default_torch_dtype
from vllm.v1.worker import workspace
from vllm.v1.worker.gpu_worker import Worker

registry._run_in_subprocess = lambda inspect: inspect()  # another process would have no device
STREAM = None if IS_NEEDED else current_stream()  # a worker leaves the default stream too

RANK = "octile_plugins.loading._rank"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# A server's defaults, but for what needs a tokenizer, or libraries that the tests can do without.
OPTIONS = {"skip_tokenizer_init": True, "attention_backend": "TRITON_ATTN", "max_model_len": 256}


def configure(folder=None, *, quantization=FP8, dtype="bfloat16", **options):
    """As `vllm serve` does, which also loads the plugins."""
    with tempfile.TemporaryDirectory() as empty:
        if folder is None:
            folder = Path(empty)
            model = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
            model |= {"num_attention_heads": 16, "dtype": dtype}
            model |= {"quantization_config": quantization} if quantization else {}
            (folder / "config.json").write_text(json.dumps(model))
            options = {"enforce_eager": True} | options
        config = EngineArgs(str(folder), **OPTIONS, **options).create_engine_config()
    config.device_config.device = torch.device(DEVICE)
    return config


def _group(rank=0, size=1):
    """It sends nothing, so a layer returns its own rank's share of a sum."""
    return SimpleNamespace(
        **dict.fromkeys(["rank", "rank_in_group", "local_rank"], rank),
        **dict.fromkeys(["is_first_rank", "is_last_rank"], True),
        world_size=size,
        all_reduce=lambda tensor: tensor,
        device_communicator=None,
        device_group=SimpleNamespace(rank=lambda: rank, size=lambda: size),
    )


@contextlib.contextmanager
def as_rank(rank, size):
    groups = {name: _group() for name in ("_WORLD", "_PP", "_DP", "_PCP", "_DCP")}
    groups |= {name: _group(rank, size) for name in ("_TP", "_EP", "_ETP")}
    with mock.patch.multiple(parallel_state, **groups), mock.patch(RANK, return_value=rank):
        yield


def captured(run):
    """A function that replays `run` from a CUDA graph, or on the CPU just calls it."""
    run()
    if IS_NEEDED:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=STREAM):
        result = run()

    def replay():
        graph.replay()
        return result

    return replay


class Loaded:
    """What `build` returns, made inside `Worker.load_model`, and Octile's lines in the log."""

    def __init__(self, build, config=None, rank=0, size=1, fill=lambda module: None):
        self.config, self._place = config or configure(), (rank, size)
        self.config.compilation_config.static_forward_context.clear()

        def load_model(**unused):
            with set_default_torch_dtype(self.config.model_config.dtype), torch.device(DEVICE):
                self.module = build()
            fill(self.module)
            process_weights_after_loading(
                self.module, self.config.model_config, torch.device(DEVICE)
            )

        worker = Worker(self.config, local_rank=0, rank=rank, distributed_init_method="")
        worker.model_runner = SimpleNamespace(load_model=load_model, get_model=lambda: self.module)
        worker._pp_transport = ...
        worker._scoped_allocator_max_split = lambda **unused: contextlib.nullcontext()
        logger = logging.getLogger("vllm.octile")
        with as_rank(rank, size), mock.patch.object(logger, "handle") as handle:
            worker.load_model()
        self.log = [call.args[0].getMessage() for call in handle.call_args_list]

    def __call__(self, *args, **kwargs):
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(torch.device(DEVICE))
        with (
            as_rank(*self._place),
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config),
            torch.inference_mode(),
        ):
            return self.module(*args, **kwargs)
