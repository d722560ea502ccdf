"""Includes run one way, from the binding down to the public headers."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# What each folder may include, besides itself.
BENEATH = {
    "octile": set(),
    "core": {"octile"},
    "sm90": {"octile", "core"},
    "kernels": {"octile", "core", "sm90"},
    "cpu": {"octile", "core"},
    "host": {"octile", "core", "kernels", "cpu"},
    "ffi": {"octile", "core", "host"},
}


def folder_of(name):
    return name.split("/")[0]


def included_by(path):
    """Ours, whether in quotes or in angle brackets."""
    found = re.findall(r'^\s*#\s*include\s*(["<])(.+?)[">]', path.read_text(), re.MULTILINE)
    return [name for mark, name in found if mark == '"' or folder_of(name) in BENEATH]


INCLUDES = {
    path.relative_to(ROOT / top).as_posix(): included_by(path)
    for top in ("include", "src")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".h", ".cpp", ".cuh", ".cu", ".inc")
}


def test_every_folder_has_its_place():
    assert {folder_of(name) for name in INCLUDES} == BENEATH.keys()


@pytest.mark.parametrize("folder", BENEATH)
def test_a_folder_includes_only_what_is_beneath_it(folder):
    strays = [
        f"{name} includes {header}"
        for name, headers in INCLUDES.items()
        for header in headers
        if folder_of(name) == folder
        and (header not in INCLUDES or folder_of(header) not in {folder, *BENEATH[folder]})
    ]
    assert strays == []


def test_headers_form_no_cycle():
    order = graphlib.TopologicalSorter(INCLUDES).static_order()  # raises on a cycle
    assert set(order) == INCLUDES.keys()
