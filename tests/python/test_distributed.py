"""The layers in two CPU processes, against one."""

import copy
import datetime
from pathlib import Path

import torch
import torch.distributed as dist

from octile import nn
from support import int32

EXAMPLES = Path(__file__).parents[2] / "examples"
RANKS = 2


def run_rank(rank, store, check):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    check()
    dist.destroy_process_group()


def run_on_every_rank(check, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "store").as_uri(), check), RANKS)


def check_parallel_layers():
    from parallel_layers import expert_parallel_errors, tensor_parallel_errors

    for measure in (tensor_parallel_errors, expert_parallel_errors):
        errors = measure(torch.device("cpu"))
        assert all(error < 1e-5 for error in errors.values()), (measure.__name__, errors)


def test_tensor_and_expert_parallel_layers(tmp_path, monkeypatch):
    run_on_every_rank(check_parallel_layers, tmp_path, monkeypatch)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.experts = nn.Linear(40, 136), nn.GroupedLinear(3, 136, 24, bias=True)

    def forward(self, x, offsets):
        return self.experts(self.dense(x), offsets).square().mean()


def check_ddp():
    alone = Model()
    together = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in (alone, together)]
    for _ in range(3):
        # Each rank leaves a different expert without rows.
        batches = [(torch.randn(30, 40), int32(ends)) for ends in ([0, 9, 30], [20, 30, 30])]
        (sum(alone(*batch) for batch in batches) / RANKS).backward()
        together(*batches[dist.get_rank()]).backward()
        for actual, expected in zip(together.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-5, atol=1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_ddp_averages_the_gradients(tmp_path, monkeypatch):
    run_on_every_rank(check_ddp, tmp_path, monkeypatch)
