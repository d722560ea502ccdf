"""Includes and imports run one way, and no folder grows past what can be taken in at a glance."""

import ast
import collections
import graphlib
import posixpath
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_FILES_IN_A_FOLDER = 18

# Each may use only those before it.
CPP_FOLDERS = [
    "octile",
    "core",
    "sm90",
    "check",
    "runtime",
    "quantize",
    "gemm/epilogue",
    "gemm/core",
    "gemm/check",
    "gemm/cpu",
    "gemm/plan",
    "gemm/planner",
    "gemm/tuning",
    "gemm/sm90/pipeline",
    "gemm/sm90/output",
    "gemm/sm90/kernel",
    "gemm/sm90/setup",
    "gemm/sm90",
    "gemm",
    "moe/core",
    "moe/few_tokens",
    "moe",
    "router",
    "fused",
    "gradients",
    "ffi",
]
PYTHON_PARTS = [
    "_frameworks",
    "_operands",
    "_runtime",
    "_ops",
    "",  # the package itself
    "compat",
    "integrations",
    "nn",
    "_measure",
    "_tune",
    "_bench",
    "_cli",
    "__main__",
]


def included_by(path):
    """Ours, whether in quotes or in angle brackets."""
    found = re.findall(r'^\s*#\s*include\s*(["<])(.+?)[">]', path.read_text(), re.MULTILINE)
    return [name for mark, name in found if mark == '"' or posixpath.dirname(name) in CPP_FOLDERS]


def imported_by(path):
    """Also inside functions. `from a import b` counts as `a.b` if that is a module."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            names += [name if name in MODULES else node.module for name in inner]
    return [name for name in names if name.partition(".")[0] == "octile"]


def module_of(path):
    return ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
        ".__init__"
    )


INCLUDES = {
    path.relative_to(ROOT / top).as_posix(): included_by(path)
    for top in ("include", "src")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".h", ".cpp", ".cuh", ".cu", ".inc")
}
MODULES = {module_of(path): path for path in (ROOT / "python" / "octile").rglob("*.py")}
IMPORTS = {name: imported_by(path) for name, path in MODULES.items()}

LANGUAGES = pytest.mark.parametrize(
    ("uses", "order", "place_of"),
    [
        pytest.param(INCLUDES, CPP_FOLDERS, posixpath.dirname, id="C++"),
        pytest.param(IMPORTS, PYTHON_PARTS, lambda name: f"{name}.".split(".")[1], id="Python"),
    ],
)


@LANGUAGES
def test_each_part_uses_only_those_before_it(uses, order, place_of):
    assert set(map(place_of, uses)) == set(order)
    strays = [
        f"{name} uses {other}"
        for name, others in uses.items()
        for other in others
        if order.index(place_of(other)) > order.index(place_of(name))
    ]
    assert strays == []


@pytest.mark.parametrize("uses", [INCLUDES, IMPORTS], ids=["C++", "Python"])
def test_files_form_no_cycle(uses):
    order = graphlib.TopologicalSorter(uses).static_order()  # raises on a cycle
    assert set(order) == uses.keys()


def test_a_header_and_its_source_count_as_one_in_cycles():
    units = collections.defaultdict(set)
    for name, headers in INCLUDES.items():
        unit = posixpath.splitext(name)[0]
        units[unit] |= {posixpath.splitext(header)[0] for header in headers} - {unit}
    assert set(graphlib.TopologicalSorter(units).static_order()) == units.keys()


def test_inline_ptx_is_only_in_sm90():
    sources = [name for name in INCLUDES if not name.startswith("octile/")]
    with_ptx = [
        name for name in sources if re.search(r"\basm\b|ptx::", (ROOT / "src" / name).read_text())
    ]
    assert set(map(posixpath.dirname, with_ptx)) == {"sm90"}


def test_folders_stay_small():
    folders = [*map(posixpath.dirname, INCLUDES), *(path.parent for path in MODULES.values())]
    sizes = collections.Counter(folders)
    assert {name: size for name, size in sizes.items() if size > MOST_FILES_IN_A_FOLDER} == {}
