"""Checks `tune`'s arguments, and gathers its shapes."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from octile._measure.feasibility import require_feasible
from octile._measure.shape import Shape, parse_shape
from octile._runtime import tuning
from octile._runtime.text import printable
from octile._tune.again import stored_jobs
from octile._tune.model_config import model_shapes
from octile._tune.nvrtc import Compiler
from octile._tune.shape_file import read_shapes
from octile._tune.tuner import Job, Tuned, Tuner

DEFAULT_TOKENS = tuple(2**power for power in range(11))
DEFAULT_SECONDS = 0.2


def _require_positive(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a positive whole number")


def _given_shape(shape: str | Sequence[int]) -> Shape:
    if not isinstance(shape, Iterable):
        raise ValueError(f"shapes holds {shape!r}; it must be a list, such as [(16, 4096, 7168)]")
    return parse_shape(shape if isinstance(shape, str) else "x".join(map(str, shape)))


def _distinct(jobs: list[Job]) -> list[Job]:
    """A job is specialized if any of its repeats is."""
    specialized = {job._replace(specialize=False) for job in jobs if job.specialize}
    plain = dict.fromkeys(job._replace(specialize=False) for job in jobs)
    return [job._replace(specialize=job in specialized) for job in plain]


def _device(wanted: str | torch.device | None) -> torch.device:
    device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {wanted!r}; it must be the cpu or a GPU that is present")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _require_writable_folder(device: torch.device) -> None:
    path = tuning.table(device.index).path
    way_out = "set OCTILE_TUNING_DIR to a folder that can be written"
    if path is None:
        raise ValueError(f"there is nowhere to save the table; {way_out}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write in {path.parent}: {error.strerror}; {way_out}") from None


def tune(
    shapes: Iterable[str | Sequence[int]] = (),
    *,
    file: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    again: bool = False,
    tokens: Sequence[int] = DEFAULT_TOKENS,
    tensor_parallel: int = 1,
    batch_invariant: bool = False,
    num_sms: int | None = None,
    specialize: bool = False,
    back_to_back: bool = False,
    seconds: float = DEFAULT_SECONDS,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> list[Tuned]:
    """Times each shape's plans, and saves the fastest for this process and later ones.

    Returns a result for each product, with `shape`, `plan`, `default_us`, `tuned_us`,
    `specialized`, `batch_invariant` and `num_sms`.

    Args:
        shapes: Each is `(M, N, K)`, or text such as "16x4096x7168" or "masked:32x20x4096x7168".
        file: A CSV file of more shapes, with the columns m, n and k, and perhaps op and groups.
        model: A config.json, its folder, or a Hugging Face model, whose layers to tune as well.
        again: Also tune the shapes of every build's table for this device, as after an upgrade.
            Each keeps its own `batch_invariant` and `num_sms`, and is specialized if it was.
        tokens: The batch sizes to tune the model for.
        tensor_parallel: How many GPUs share each of the model's layers.
        batch_invariant: Tune for calls with this option, rather than for those without.
        num_sms: Likewise.
        specialize: Also compile a kernel for each shape, and keep it where it is faster. This needs
            a GPU, NVRTC and CUDA's headers.
        back_to_back: Time calls one straight after another. By default each follows another
            library's small kernel, as in a model, and the times include that kernel's.
        seconds: How long to spend screening each product's plans, before the best few race.
        device: By default the current GPU, or the CPU if there is none.
        progress: Print each result on stderr.
    """
    try:
        for count in tokens:
            _require_positive("one of tokens", count)
        _require_positive("tensor_parallel", tensor_parallel)
        _require_positive("num_sms", 1 if num_sms is None else num_sms)
        if not seconds >= 0:
            raise ValueError(f"seconds is {seconds}; it must be 0 or more")
        chosen = [
            _given_shape(shape) for shape in ([shapes] if isinstance(shapes, str) else shapes)
        ]
        if file is not None:
            chosen += read_shapes(Path(os.path.expanduser(file)))
        if model is not None:
            chosen += model_shapes(os.fspath(model), tokens, tensor_parallel)
        if not chosen and not again:
            raise ValueError("there is nothing to tune; give shapes, a file or a model")
        if not chosen and (batch_invariant or num_sms):
            raise ValueError(
                "shapes that are tuned again keep their own batch_invariant and num_sms; "
                "leave those out, or give the shapes that they are for"
            )
        place = _device(device)
        if specialize and place.type != "cuda":
            raise ValueError("the cpu has no kernels to specialize; use a GPU, or leave that out")
        jobs = stored_jobs(place.index) if again else []
        jobs += [Job(shape, bool(batch_invariant), num_sms) for shape in chosen]
        jobs = _distinct([job._replace(specialize=job.specialize or specialize) for job in jobs])
        for job in jobs:
            require_feasible(job.shape, place)
        _require_writable_folder(place)
    except ValueError as error:
        raise ValueError(f"tune: {printable(error)}") from None

    compiles = place.type == "cuda" and any(job.specialize for job in jobs)
    tuner = Tuner(place, seconds, progress, back_to_back)
    return tuner.run(jobs, Compiler() if compiles else None)
