"""Puts Octile's layers in an engine just before it loads a model, and then says what they took."""

import functools
import importlib
import logging
import os
from types import ModuleType
from typing import Any

from octile_plugins.engines import Engine
from octile_plugins.fit import first_misfit
from octile_plugins.imports import when_imported

SWITCH = "OCTILE_PLUGINS"


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "").lower() in ("0", "false", "no", "off")


def _logger(engine: Engine) -> logging.Logger:
    return logging.getLogger(f"{engine.package}.octile")  # which has the engine's handlers


def _warn(engine: Engine, cause: str) -> None:
    _logger(engine).warning(
        "Octile's plugin does not fit this %s, which keeps every layer: %s. It was made for %s %s. "
        "%s=0 turns it off.",
        *(engine.name, cause, engine.name, engine.tested_version, SWITCH),
    )


def _rank() -> int:
    import torch.distributed

    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


@functools.cache
def _install(engine: Engine, speaks: bool) -> ModuleType | None:
    if (cause := first_misfit(engine.hooks)) is None:
        try:
            # The import does all that can fail, so the engine is changed wholly or not at all.
            integration = importlib.import_module(f"octile.integrations.{engine.package}")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        else:
            integration.install()
            return integration
    if speaks:
        _warn(engine, cause)
    return None


def _wrap_loader(engine: Engine, module: ModuleType) -> None:
    owner = getattr(module, engine.loader_class)
    load_model = owner.load_model

    @functools.wraps(load_model)
    def load_with_octile(worker: Any, *args: Any, **kwargs: Any) -> Any:
        speaks = _rank() == 0
        integration = _install(engine, speaks)
        result = load_model(worker, *args, **kwargs)
        if integration and (line := integration.report(worker)) and speaks:
            _logger(engine).info("%s", line)
        return result

    owner.load_model = load_with_octile


@functools.cache
def attach(engine: Engine) -> None:
    if is_switched_off():
        return
    if cause := first_misfit([engine.loader_hook]):
        _warn(engine, cause)
        os.environ[SWITCH] = "0"  # or each process that this one starts would warn again
    else:
        when_imported(engine.loader_module, functools.partial(_wrap_loader, engine))
