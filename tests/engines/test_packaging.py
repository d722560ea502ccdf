"""Octile beside the engines' published packages."""

import importlib.metadata

import pytest
from packaging.requirements import Requirement

from octile._cli import main
from octile_plugins.engines import ENGINES

EACH_ENGINE = pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.package)


def requirements_of(package):
    found = map(Requirement, importlib.metadata.requires(package))
    return {each.name: each for each in found if not each.marker or each.marker.evaluate()}


@EACH_ENGINE
def test_octile_accepts_what_the_engine_pins(engine):
    ours, theirs = requirements_of("octile"), requirements_of(engine.package)
    pins = {
        name: bound.version
        for name in ours.keys() & theirs.keys()
        for bound in theirs[name].specifier
        if bound.operator == "=="
    }
    assert pins.keys() >= {"torch", "apache-tvm-ffi"}
    assert {name: pin for name, pin in pins.items() if pin not in ours[name].specifier} == {}


@EACH_ENGINE
def test_info_finds_that_the_plugin_fits(engine, capsys):
    main(["info"])
    assert f"{engine.name} {engine.tested_version}: the plugin fits\n" in capsys.readouterr().out
