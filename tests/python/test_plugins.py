"""How the plugins attach to an engine, here a made-up one. tests/engines has the real ones."""

import importlib
import logging
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from octile_plugins import engines, loading, status
from octile_plugins.fit import first_misfit

WORKER = """
from os import sep as separator
SETTING: int = 1
class Worker:
    def load_model(self, name, *, quickly=False):
        return f"loaded {name}"
"""


@pytest.fixture
def engine(tmp_path, monkeypatch, caplog):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "__init__.py").touch()
    (tmp_path / "toy" / "worker.py").write_text(WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setenv(loading.SWITCH, "1")
    caplog.set_level(logging.INFO)
    yield engines.VLLM._replace(
        name="Toy", package="toy", loader_module="toy.worker", hooks=("toy.worker:SETTING",)
    )
    loading.attach.cache_clear()
    loading._install.cache_clear()
    for name in ("toy", "toy.worker"):
        sys.modules.pop(name, None)


@pytest.fixture
def integration(monkeypatch):
    module = SimpleNamespace(install=mock.Mock(), report=mock.Mock(return_value="It took all."))
    monkeypatch.setitem(sys.modules, "octile.integrations.toy", module)
    return module


def load_two_models():
    worker = importlib.import_module("toy.worker").Worker()
    assert [worker.load_model(name) for name in "ab"] == ["loaded a", "loaded b"]


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_it_installs_once_when_a_model_loads(engine, integration, caplog, is_imported_first):
    if is_imported_first:
        importlib.import_module("toy.worker")
    loading.attach(engine)
    loading.attach(engine)
    assert ("toy.worker" in sys.modules) == is_imported_first
    importlib.import_module("toy.worker")
    integration.install.assert_not_called()
    load_two_models()
    integration.install.assert_called_once()
    assert caplog.messages == ["It took all."] * 2


def test_one_variable_turns_it_off(engine, integration, caplog, monkeypatch):
    monkeypatch.setenv("OCTILE_PLUGINS", "0")
    loading.attach(engine)
    load_two_models()
    integration.install.assert_not_called()
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hooks": ("toy.worker:Worker.load_model(name)",)}, "does not take (name)"),
        ({"loader_class": "Runner"}, "has no Runner.load_model"),
        ({"loader_module": "toy.gone"}, "toy.gone has no"),
    ],
)
def test_a_misfit_takes_nothing_and_warns_once(engine, integration, caplog, change, cause):
    loading.attach(engine._replace(**change))
    load_two_models()
    integration.install.assert_not_called()
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert cause in record.message


def test_an_integration_that_cannot_be_imported_leaves_the_engine_working(engine, caplog):
    loading.attach(engine)
    load_two_models()
    [message] = caplog.messages
    assert "keeps every layer: ModuleNotFoundError" in message


@pytest.mark.parametrize(
    ("hook", "fits"),
    [
        ("separator", True),
        ("sep", False),
        ("Worker.load_model(name, quickly)", True),
        ("Worker.load_model(quickly, name)", False),
        ("Worker.load_model()", False),
        ("Worker.SETTING", False),
        ("SETTING()", False),
    ],
)
def test_hooks_are_read_from_the_source(engine, hook, fits):
    assert (first_misfit([f"toy.worker:{hook}"]) is None) == fits
    assert "toy" not in sys.modules


def test_the_entry_points_import_neither_torch_nor_the_library():
    script = """if True:
        import sys, octile_plugins
        octile_plugins.register_vllm()
        octile_plugins.register_sglang()
        assert not {"octile", "torch", "tvm_ffi", "vllm", "sglang"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_what_info_says(engine, monkeypatch):
    def says(engine):
        monkeypatch.setattr(status, "ENGINES", [engine])
        return status.describe_engines()[0]

    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert says(engine._replace(package="no_such_engine")) == "Toy: not installed"
    assert "does not fit, since toy has no x" in says(engine._replace(hooks=("toy:x",)))
    assert "entry point is missing" in says(engine._replace(entry_point_group="no.such.group"))
    engine = engine._replace(entry_point_group="console_scripts")  # which also has an `octile`
    assert says(engine).endswith("the plugin fits")
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert says(engine).endswith("fits, but VLLM_PLUGINS leaves it out")
    assert says(engine._replace(empty_list_allows_none=False)).endswith("the plugin fits")
    monkeypatch.setenv("OCTILE_PLUGINS", "0")
    assert says(engine).endswith("fits, but OCTILE_PLUGINS turns it off")
