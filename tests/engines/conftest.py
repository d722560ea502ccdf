import os
import tempfile

import pytest
import torch

_CACHES = tempfile.TemporaryDirectory()
os.environ.pop("OCTILE_PLUGINS", None)
os.environ |= {"OCTILE_TUNING_DIR": "", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_CACHE_ROOT": _CACHES.name, "SGLANG_CACHE_DIR": _CACHES.name}
# Whether vLLM prefers these depends on the machine's toolkit. Without them, its choice is CUTLASS.
os.environ["VLLM_DISABLED_KERNELS"] = (
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel,DeepGemmFp8BlockLinearKernel"
)


def pytest_unconfigure():
    _CACHES.cleanup()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
