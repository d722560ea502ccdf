"""Taking over the name `deep_gemm`. Each case runs in a fresh process."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

SWITCH_FILE = Path(__file__).parents[2] / "python" / "octile_deep_gemm.pth"

# Stands in for a real DeepGEMM, and imports itself both by name and relatively.
REAL_FILES = {
    "__init__.py": """
        from deep_gemm.utils import only_real_helper
        from . import epilogue, mega
        calls = []
        def fp8_gemm_nt(*args, **kwargs): return "real"
        def bf16_gemm_nt(): return "real"
        import sys
        for function in (fp8_gemm_nt, bf16_gemm_nt):
            sys.modules[f"{__name__}.{function.__name__}"] = function
        def set_num_sms(count): calls.append(("num_sms", count))
        def set_pdl(enable): calls.append(("pdl", enable))
    """,
    "utils/__init__.py": "def only_real_helper(): return 'real'",
    "epilogue.py": "def Alpha(alpha): return 'real', alpha",
    "mega.py": "NAME = 'mega'",
    "late.py": "from deep_gemm import fp8_gemm_nt",
}


def write_package(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


@pytest.fixture
def run(tmp_path):
    """Runs a script that has `tmp_path` as a site directory, and no DeepGEMM but what is there."""
    shutil.copy(SWITCH_FILE, tmp_path)
    prelude = f"""
        import importlib.machinery, site, sys
        find = importlib.machinery.PathFinder.find_spec
        importlib.machinery.PathFinder.find_spec = lambda name, path=None, target=None: find(
            name, [{str(tmp_path)!r}] if name == "deep_gemm" else path, target
        )
        site.addsitedir({str(tmp_path)!r})
    """

    def run_script(source, **environment):
        script = textwrap.dedent(prelude) + textwrap.dedent(source)
        environment = {**os.environ, "OCTILE_REPLACE_DEEP_GEMM": "", **environment}
        subprocess.run([sys.executable, "-B", "-c", script], env=environment, check=True)

    return run_script


def test_install_without_a_real_deep_gemm(run):
    run("""
        import importlib.util, octile, pytest
        layer = octile.compat.deep_gemm
        assert importlib.util.find_spec("deep_gemm") is None
        octile.compat.install()
        octile.compat.install()
        assert importlib.util.find_spec("deep_gemm") is not None
        from deep_gemm.utils.layout import get_tma_aligned_size
        import deep_gemm.testing, deep_gemm.utils.math
        assert deep_gemm is layer and importlib.util.find_spec("deep_gemm") is not None
        assert sys.modules["deep_gemm.utils.layout"] is layer.utils.layout
        assert get_tma_aligned_size is layer.get_tma_aligned_size
        from deep_gemm.epilogue import Alpha
        assert Alpha is deep_gemm.epilogue.Alpha
        with pytest.raises(AttributeError, match="deep_gemm.bf16_gemm_nt .* no real DeepGEMM is"):
            deep_gemm.bf16_gemm_nt
        with pytest.raises(ModuleNotFoundError, match="deep_gemm.mega .* no real DeepGEMM is"):
            import deep_gemm.mega
    """)


@pytest.mark.parametrize("real_came_first", [False, True])
def test_missing_names_and_settings_go_to_a_real_deep_gemm(run, tmp_path, real_came_first):
    write_package(tmp_path / "deep_gemm", REAL_FILES)
    run(f"""
        import octile.compat.deep_gemm as layer, octile, pytest
        if {real_came_first}:
            import deep_gemm
            assert deep_gemm.fp8_gemm_nt() == "real"
        octile.compat.install()
        import deep_gemm
        deep_gemm.set_num_sms(112)
        deep_gemm.set_compile_mode(0)
        assert deep_gemm.bf16_gemm_nt() == "real"
        deep_gemm.set_pdl(False)
        assert deep_gemm.calls == [("num_sms", 112), ("pdl", False)]
        from deep_gemm.utils import only_real_helper
        from deep_gemm.mega import NAME
        import deep_gemm.late, deep_gemm.bf16_gemm_nt, deep_gemm.fp8_gemm_nt as product
        assert product is layer.fp8_gemm_nt and deep_gemm.bf16_gemm_nt() == "real"
        assert deep_gemm is layer and deep_gemm.late.fp8_gemm_nt() == "real"
        assert deep_gemm.fp8_gemm_nt(None, None, None, recipe=(1, 32, 32)) == "real"
        assert deep_gemm.epilogue.Alpha(2) == ("real", 2)
        assert deep_gemm.fp8_gemm_nt.__module__.startswith("octile.")
        with pytest.raises(AttributeError, match="the installed DeepGEMM lacks it too"):
            deep_gemm.no_such_name
    """)


def test_a_broken_deep_gemm_is_reported(run, tmp_path):
    write_package(tmp_path / "deep_gemm", {"__init__.py": "raise OSError('no toolkit')"})
    run("""
        import octile, pytest
        octile.compat.install()
        import deep_gemm
        with pytest.raises(AttributeError, match="failed to load .*no toolkit"):
            deep_gemm.bf16_gemm_nt
        with pytest.raises(ValueError, match="cannot serve that, .*failed to load .*no toolkit"):
            deep_gemm.fp8_gemm_nt(None, None, None, recipe=(1, 32, 32))
        assert sys.modules["deep_gemm"] is octile.compat.deep_gemm
    """)


def test_the_switch_loads_nothing_until_deep_gemm_is_imported(run, tmp_path):
    write_package(tmp_path / "vllm", {"third_party/deep_gemm.py": "def einsum(): return 'vllm'"})
    run(
        """
        assert "octile" not in sys.modules and "torch" not in sys.modules
        import deep_gemm.utils.layout, vllm
        assert deep_gemm.__name__ == "octile.compat.deep_gemm"
        assert deep_gemm.einsum() == "vllm"
        assert not deep_gemm._settings.settings.batch_invariant
        """,
        OCTILE_REPLACE_DEEP_GEMM="1",
        OCTILE_BATCH_INVARIANT="0",
    )


def test_an_installation_has_the_switch():
    if "octile" not in importlib.metadata.entry_points(group="console_scripts").names:
        pytest.skip("Octile is only on the path")
    script = "import deep_gemm; assert deep_gemm.__name__ == 'octile.compat.deep_gemm'"
    environment = {**os.environ, "OCTILE_REPLACE_DEEP_GEMM": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
