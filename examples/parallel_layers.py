"""Tensor-parallel and expert-parallel layers, checked against the same layers in one process.

Run it with `torchrun --nproc-per-node 2 examples/parallel_layers.py`.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import gelu

from octile.nn import GroupedLinear, Linear

WIDTH = 256
TOKENS_PER_RANK = 100
EXPERTS_PER_RANK = 3
# A multiple of 128, so that a shard has the same scale blocks as the whole weight.
HIDDEN_PER_RANK = 256


def summed(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def exchanged(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent)
    return result


class Collective(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, on_value: Any, on_gradient: Any) -> Any:
        ctx.on_gradient = on_gradient
        return on_value(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.on_gradient(grad), None, None


def all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Any:
    return Collective.apply(
        rows, lambda x: exchanged(x, sent, received), lambda grad: exchanged(grad, received, sent)
    )


def shard(whole: Tensor, axis: int = 0) -> Tensor:
    return whole.chunk(dist.get_world_size(), axis)[dist.get_rank()]


class TensorParallelMlp(torch.nn.Module):
    """Each rank has all the tokens and a slice of the hidden features."""

    def __init__(self, up_weight: Tensor, down_weight: Tensor) -> None:
        super().__init__()
        up_weight, down_weight = shard(up_weight, 0), shard(down_weight, 1)
        hidden, width = up_weight.shape
        self.up = Linear(width, hidden, bias=False, device=up_weight.device)
        self.down = Linear(hidden, width, bias=False, device=up_weight.device)
        self.load_state_dict({"up.weight": up_weight, "down.weight": down_weight})

    def forward(self, x: Tensor) -> Any:
        x = Collective.apply(x, torch.Tensor.detach, summed)
        return Collective.apply(self.down(gelu(self.up(x))), summed, torch.Tensor.detach)


def apply_experts(experts: GroupedLinear, rows: Tensor, choices: Tensor) -> Any:
    """Sends row `i` through expert `choices[i]`."""
    sorted_choices, order = choices.sort(stable=True)
    groups = torch.arange(experts.num_groups, device=rows.device)
    offsets = torch.searchsorted(sorted_choices, groups, right=True, out_int32=True)
    return experts(rows[order], offsets)[order.argsort()]


class ExpertParallelLinear(torch.nn.Module):
    """Each rank has its own tokens and some of the experts. Tokens travel there and back."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups, outputs, inputs = shard(weight).shape
        self.experts = GroupedLinear(groups, inputs, outputs, device=weight.device)
        self.experts.load_state_dict({"weight": shard(weight)})

    def forward(self, x: Tensor, choices: Tensor) -> Any:
        ranks, local_experts = dist.get_world_size(), self.experts.num_groups
        choices, order = choices.sort(stable=True)
        counts = torch.bincount(choices // local_experts, minlength=ranks)
        # torch's all-to-all needs its sizes on the host. The layer itself does not.
        sent, received = counts.tolist(), exchanged(counts, [1] * ranks, [1] * ranks).tolist()

        rows = all_to_all(x[order], sent, received)
        rows = apply_experts(self.experts, rows, exchanged(choices, sent, received) % local_experts)
        return all_to_all(rows, received, sent)[order.argsort()]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm() / expected.norm()).detach())


def tensor_parallel_errors(device: torch.device) -> dict[str, float]:
    hidden = HIDDEN_PER_RANK * dist.get_world_size()
    up, down = Linear(WIDTH, hidden, False, device), Linear(hidden, WIDTH, False, device)
    x = torch.randn(TOKENS_PER_RANK, WIDTH, device=device, requires_grad=True)
    grad = torch.randn_like(x)
    whole = down(gelu(up(x)))
    x_grad, up_grad, down_grad = torch.autograd.grad(whole, (x, up.weight, down.weight), grad)

    mlp = TensorParallelMlp(up.weight, down.weight)
    y = mlp(x)
    gradients = torch.autograd.grad(y, (x, mlp.up.weight, mlp.down.weight), grad)
    return {
        "output": relative_error(y, whole),
        "input gradient": relative_error(gradients[0], x_grad),
        "up gradient": relative_error(gradients[1], shard(up_grad, 0)),
        "down gradient": relative_error(gradients[2], shard(down_grad, 1)),
    }


def expert_parallel_errors(device: torch.device) -> dict[str, float]:
    ranks = dist.get_world_size()
    experts = GroupedLinear(EXPERTS_PER_RANK * ranks, WIDTH, WIDTH, device=device)
    x = torch.randn(TOKENS_PER_RANK * ranks, WIDTH, device=device, requires_grad=True)
    grad = torch.randn_like(x)
    choices = torch.randint(1, experts.num_groups, (len(x),), device=device)  # expert 0 is idle
    whole = apply_experts(experts, x, choices)
    x_grad, weight_grad = torch.autograd.grad(whole, (x, experts.weight), grad)

    layer, own_x = ExpertParallelLinear(experts.weight), shard(x)
    y = layer(own_x, shard(choices))
    gradients = torch.autograd.grad(y, (own_x, layer.experts.weight), shard(grad))
    return {
        "output": relative_error(y, shard(whole)),
        "input gradient": relative_error(gradients[0], shard(x_grad)),
        "weight gradient": relative_error(gradients[1], shard(weight_grad)),
    }


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)  # every rank draws the same whole layers and tokens
    for kind, errors in (("tensor", tensor_parallel_errors), ("expert", expert_parallel_errors)):
        report = ", ".join(f"{name} {error:.1e}" for name, error in errors(device).items())
        print(f"rank {dist.get_rank()}, {kind}-parallel, relative errors: {report}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
