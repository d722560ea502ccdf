import dataclasses
import os

import pytest
import torch

os.environ["OCTILE_TUNING_DIR"] = ""  # or the user's tables would choose the plans

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
NEEDS_GPU = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
CUDA = pytest.param("cuda", marks=[NEEDS_GPU, pytest.mark.cuda])


def pytest_configure():
    if os.environ.get("OCTILE_TEST_NEEDS_GPU") and not HAS_HOPPER:
        raise pytest.UsageError("these checks need a Hopper GPU, and torch finds none")


@pytest.fixture(params=["cpu", CUDA])
def back_end(request):
    """Runs a test once on each back end. torch's default device stays the CPU."""
    return request.param


@pytest.fixture
def device(back_end):
    """Runs a test once on each back end, with that device as torch's default."""
    torch.manual_seed(0)
    with torch.device(back_end):
        yield back_end


@pytest.fixture(params=[CUDA])
def gpu_back_end(request):
    """As `back_end`, for what exists only on a GPU."""
    return request.param


@pytest.fixture
def gpu(gpu_back_end):
    """For what exists only on a GPU, or is too large for a CPU."""
    torch.manual_seed(0)
    with torch.device(gpu_back_end):
        yield gpu_back_end


@pytest.fixture
def tuning_dir(tmp_path, monkeypatch):
    """A tuning folder that does not exist yet, for this process and its children."""
    from octile._runtime import tuning

    monkeypatch.setenv("OCTILE_TUNING_DIR", str(tmp_path / "tuning"))
    with tuning.in_use(True):
        yield tmp_path / "tuning"


@pytest.fixture
def fresh_deep_gemm(monkeypatch):
    """The DeepGEMM layer with no real one behind it. Its settings are put back afterwards."""
    from octile.compat.deep_gemm import _fallback, _settings

    def import_nothing(may_be_vllms):
        raise ModuleNotFoundError(name="deep_gemm")

    monkeypatch.setattr(_fallback, "import_package", import_nothing)
    monkeypatch.setattr(_fallback, "_real", None)
    monkeypatch.setattr(_fallback, "_settings_so_far", {})
    _fallback._try_to_load.cache_clear()
    for name, value in dataclasses.asdict(_settings.settings).items():
        monkeypatch.setattr(_settings.settings, name, value)
    yield
    _fallback._try_to_load.cache_clear()
    torch.compiler.reset()  # graphs remember whether there was a real one
