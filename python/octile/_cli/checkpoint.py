"""Finds the linear layers' weights in a safetensors checkpoint."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from octile._cli.common import CommandError, import_tool
from octile._ops.quantize import dequantize
from octile._runtime.text import first_line, printable

_LOOKUP_TABLE = re.compile(r"embed|(^|\.)w[tp]e\.|^shared\.")
_SCALE_ENDINGS = "_scale_inv", "_scale"  # both multiply the data


def _files(model: str) -> list[Path]:
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
            raise CommandError(f"there is no file or folder {model}")
        hub = import_tool("huggingface_hub", "downloading a model")
        try:
            path = Path(hub.snapshot_download(model, allow_patterns="*.safetensors"))
        except Exception as error:  # the hub's errors share no narrower base
            reason = first_line(error)
            raise CommandError(f"could not get {model} from Hugging Face: {reason}") from None
    files = sorted(path.glob("*.safetensors"))
    if not files:
        raise CommandError(f"{model} has no .safetensors files")
    return files


def _natural_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def _dequantized(weight: Tensor, scales: Tensor) -> Tensor:
    if not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}, and only floating-point ones are known")
    return dequantize((weight, scales.float()))


def linear_weights(model: str) -> Iterator[tuple[str, Tensor]]:
    """Each layer's name and `[N, K]` weight, read one at a time. Block-FP8 ones are dequantized."""
    safetensors = import_tool("safetensors", "reading a model")
    file_of = {}
    for path in _files(model):
        try:
            file = safetensors.safe_open(path, framework="pt")
        except (safetensors.SafetensorError, OSError) as error:
            raise CommandError(f"{path} is not a safetensors file: {error}") from None
        file_of.update(dict.fromkeys(file.keys(), file))

    for name in sorted(file_of, key=_natural_order):
        shape = file_of[name].get_slice(name).get_shape()
        if not name.endswith("weight") or len(shape) != 2 or _LOOKUP_TABLE.search(name):
            continue
        try:
            weight = file_of[name].get_tensor(name)
            scales = [each for end in _SCALE_ENDINGS if (each := name + end) in file_of]
            if weight.dtype == torch.float8_e4m3fn and scales:
                weight = _dequantized(weight, file_of[scales[0]].get_tensor(scales[0]))
        except (safetensors.SafetensorError, ValueError, RuntimeError) as error:
            raise CommandError(f"{name} cannot be read: {first_line(error)}") from None
        if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            lack = " without scales" if weight.dtype == torch.float8_e4m3fn else ""
            print(f"{printable(name)} is left out: it is {weight.dtype}{lack}", file=sys.stderr)
        elif weight.numel():
            yield name.removesuffix(".weight"), weight
