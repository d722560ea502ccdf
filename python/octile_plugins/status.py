"""What `octile info` says about the engines."""

import importlib.metadata
import os

from octile_plugins.engines import ENGINES, Engine
from octile_plugins.fit import first_misfit, folder_of
from octile_plugins.loading import SWITCH, is_switched_off


def _version_of(engine: Engine) -> str:
    try:
        return importlib.metadata.version(engine.package)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def _why_not_loaded(engine: Engine) -> str | None:
    if is_switched_off():
        return f"{SWITCH} turns it off"
    if "octile" not in importlib.metadata.entry_points(group=engine.entry_point_group).names:
        return "its entry point is missing: install Octile with pip"
    allowed = os.environ.get(engine.allow_list)
    has_list = allowed or (allowed is not None and engine.empty_list_allows_none)
    if has_list and "octile" not in map(str.strip, str(allowed).split(",")):
        return f"{engine.allow_list} leaves it out"
    return None


def _describe(engine: Engine) -> str:
    if folder_of(engine.package) is None:
        return f"{engine.name}: not installed"
    found = f"{engine.name} {_version_of(engine)}: the plugin"
    if cause := first_misfit([engine.loader_hook, *engine.hooks]):
        return f"{found} does not fit, since {cause}. It was made for {engine.tested_version}"
    obstacle = _why_not_loaded(engine)
    return f"{found} fits, but {obstacle}" if obstacle else f"{found} fits"


def describe_engines() -> list[str]:
    return [_describe(engine) for engine in ENGINES]
