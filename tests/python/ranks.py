"""Runs checks in two CPU processes. Those are slow to start, so a file's checks share a pair."""

import datetime
import functools
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

EXAMPLES = Path(__file__).parents[2] / "examples"
RANKS = 2


class Checks(dict):
    def add(self, **variants):
        """Registers a function of (folder, ...), once for each value of its one other argument."""

        def register(function):
            for name, values in variants.items() or [(None, [None])]:
                for value in values:
                    arguments = {name: value} if name else {}
                    label = function.__name__ + (f"-{name}={value}" if name else "")
                    self[label] = functools.partial(function, **arguments)
            return function

        return register

    def run(self, folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(EXAMPLES)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")  # or transformers would give each rank a GPU
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            torch.multiprocessing.spawn(_run_rank, (self, folder), RANKS)
        return folder


def _run_rank(rank, checks, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, RANKS, rank)
    for number, (name, function) in enumerate(checks.items()):
        torch.manual_seed(0)
        try:
            function(folder / str(number))
            outcome = ""
        except Exception:
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    dist.destroy_process_group()


def assert_passed(folder, name):
    failures = "".join((folder / f"{name}.{rank}").read_text() for rank in range(RANKS))
    assert not failures, failures


@functools.cache
def mesh():
    return init_device_mesh("cpu", (RANKS,))
