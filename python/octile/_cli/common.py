"""What the commands share."""

import argparse
import importlib
from collections.abc import Iterable
from types import ModuleType

import torch

from octile._measure.shape import Shape, parse_shape
from octile._measure.workloads import BUILDERS
from octile._runtime.native import gpus


class CommandError(Exception):
    """A failure that the user can mend. It is shown without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def shape_argument(text: str) -> Shape:
    try:
        return parse_shape(text, BUILDERS)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def import_tool(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise CommandError(f"{purpose} needs {name}; run `pip install {name}`") from None


def add_suite_argument(parser: argparse.ArgumentParser, names: Iterable[str], text: str) -> None:
    parser.add_argument("--suite", action="extend", nargs="+", default=[], choices=names, help=text)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        help="where to run (default: a Hopper GPU if there is one, otherwise the CPU)",
    )


def choose_device(wanted: str | None) -> tuple[torch.device, str]:
    """The device, made current, and a description of it."""
    if wanted == "cpu":
        return torch.device("cpu"), "the CPU"
    found = gpus()
    hoppers = [index for index, gpu in enumerate(found) if gpu.supported]
    if hoppers and torch.cuda.is_available():
        torch.cuda.set_device(hoppers[0])
        return torch.device("cuda", hoppers[0]), found[hoppers[0]].name
    if hoppers:
        reason = "this build of torch cannot use the GPU"
    elif found:
        reason = f"{found[0].name} is not a Hopper GPU"
    else:
        reason = "no GPU was found"
    if wanted == "cuda":
        raise CommandError(f"{reason}; try --device cpu")
    return torch.device("cpu"), f"the CPU ({reason})"
