"""Fits the cost model's correction to sweeps, and writes its weights into the source tree."""

import argparse
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octile._runtime import planner
from tools.planner import record

_WEIGHTS = Path(__file__).parents[2] / "src/gemm/planner/correction_weights.inc"
_WIDTHS = 64, 16
# Added to all of a product's plans alike, so that the network cannot learn products by heart.
_NOISE = 0.025
_STEPS = 25_000
_PRODUCTS_PER_STEP = 48


class Samples(NamedTuple):
    """A row for each product, with its timed plans and then padding."""

    features: Tensor
    log_rough: Tensor
    log_times: Tensor
    is_real: Tensor

    def select(self, products: Tensor) -> "Samples":
        return Samples(*(part[products] for part in self))


def _samples_of(timings: record.Timings) -> Samples:
    plans = [plan for plan in timings.candidates() if record.name_of(plan) in timings.times_us]
    rough_us = [planner.rough_us(plan) for plan in plans]
    features = [list(planner.features(plan).values()) for plan in plans]
    times = torch.tensor([timings.times_us[record.name_of(plan)] for plan in plans])
    if timings.shape.startswith("moe:"):  # less the rest of the layer, which no plan changes
        times += min(rough_us) - times.min()
    return Samples(torch.tensor(features), torch.tensor(rough_us).log(), times.log(), times > 0)


def gather(sweep: list[record.Timings]) -> Samples:
    parts = zip(*map(_samples_of, sweep), strict=True)
    return Samples(*(nn.utils.rnn.pad_sequence(list(part), batch_first=True) for part in parts))


def _with_age(samples: Samples, is_old: Tensor) -> Samples:
    """One more input lets old timings teach what still holds, and take the blame for the rest."""
    ages = is_old.float()[:, None, None].expand_as(samples.features[..., :1])
    return samples._replace(features=torch.cat([samples.features, ages], -1))


def _loss(network: nn.Module, samples: Samples) -> Tensor:
    """Only a product's ranking matters, and most of all among its fastest plans."""
    predicted = samples.log_rough + network(
        samples.features + _NOISE * torch.randn_like(samples.features[:, :1])
    ).squeeze(-1)
    best = samples.log_times.masked_fill(~samples.is_real, torch.inf).amin(1, keepdim=True)
    regrets = (samples.log_times - best) * samples.is_real
    # A slow plan counts too while the network favours it.
    chances = (-predicted / 0.03).masked_fill(~samples.is_real, -torch.inf).softmax(1)
    weights = ((-regrets / 0.15).exp() + 0.05) * samples.is_real
    weights = weights / weights.sum(1, keepdim=True) + 0.3 * chances.detach()
    errors = predicted - samples.log_times
    offsets = (weights * errors).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    spread = (weights * ((errors - offsets) ** 2 + 1e-4).sqrt()).sum(1)
    return torch.mean(spread + 0.3 * (chances * regrets).sum(1) + 0.05 * offsets.abs().squeeze(1))


def fit(samples: Samples, is_old: Tensor) -> nn.Sequential:
    """`is_old` marks the products timed on other kernels, which fill half of each batch."""
    torch.manual_seed(0)
    samples = _with_age(samples, is_old)
    chances = 1 / torch.where(is_old, is_old.sum(), (~is_old).sum())
    first, second = _WIDTHS
    inputs = nn.Linear(samples.features.shape[-1], first)
    network = nn.Sequential(
        inputs, nn.ReLU(),
        nn.Linear(first, second), nn.ReLU(),
        nn.Linear(second, 1), nn.Tanh(),
    )  # fmt: skip
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=_STEPS)
    for _ in range(_STEPS):
        batch = samples.select(chances.multinomial(_PRODUCTS_PER_STEP, replacement=True))
        optimizer.zero_grad()
        _loss(network, batch).backward()
        optimizer.step()
        schedule.step()
    inputs.weight = nn.Parameter(inputs.weight[:, :-1])  # the planner's products are never old
    inputs.in_features -= 1
    return network


def source_of(network: nn.Sequential) -> str:
    lines = ["// Written by tools/planner/fit.py."]
    for number, layer in enumerate(part for part in network if isinstance(part, nn.Linear)):
        values = torch.cat([layer.weight.T.flatten(), layer.bias])
        text = ", ".join(str(round(10_000 * value)) for value in values.tolist())
        lines.append(
            f"constexpr Layer<{layer.in_features}, {layer.out_features}> kLayer{number}({{"
        )
        lines += [line.replace(" ", "") for line in textwrap.wrap(text, 120)]
        lines.append("});")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+", help="files that `sweep` wrote")
    sweeps = [record.read(path) for path in parser.parse_args().sweeps]
    products = [timings for sweep in sweeps for timings in sweep.products]
    kernels = record.kernels_id()
    is_old = torch.tensor([sweep.kernels != kernels for sweep in sweeps for _ in sweep.products])
    _WEIGHTS.write_text(source_of(fit(gather(products), is_old)))
    print(f"Fitted to {len(products)} products. Rebuild to use {_WEIGHTS}.")


if __name__ == "__main__":
    main()
