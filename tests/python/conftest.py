import os

import pytest
import torch

os.environ["OCTILE_TUNING_DIR"] = ""  # or the user's tables would choose the plans

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
NEEDS_GPU = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    """Runs a test once on each back end, with that device as torch's default."""
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    """For what exists only on a GPU, or is too large for a CPU."""
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def tuning_dir(tmp_path, monkeypatch):
    """A tuning folder that does not exist yet, for this process and its children."""
    from octile import _tables

    monkeypatch.setenv("OCTILE_TUNING_DIR", str(tmp_path / "tuning"))
    with _tables.in_use(True):
        yield tmp_path / "tuning"
