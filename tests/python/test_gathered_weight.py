"""A weight that was quantized in shards, with one process in the place of FSDP's two."""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import octile
from octile import nn
from octile.nn._training.fsdp import _Shard
from training_support import Step, assert_all_same, captured


def gather(step):
    """Does with the extension methods what FSDP does."""
    step.weights = []
    layers = step.layer.children() if step.kind == "mlp" else [step.layer]
    for layer, name, format in [(each, *item) for each in layers for item in each._formats.items()]:
        weight = getattr(layer, name).detach()
        padded = weight.new_zeros((256 if weight.ndim == 2 else 4, *weight.shape[1:]))
        padded[: len(weight)] = weight
        shards = [_Shard(part, format) for part in padded.chunk(2)]
        arguments = None, weight.shape, weight.stride(), layer, MixedPrecisionPolicy()
        sent = [shard.fsdp_pre_all_gather(*arguments)[0] for shard in shards]
        received = tuple(map(torch.cat, zip(*sent, strict=True)))
        whole, _ = shards[0].fsdp_post_all_gather(received, weight.shape, weight.dtype)
        setattr(layer, name, torch.nn.Parameter(whole))
        step.weights.append(getattr(layer, name))


@pytest.mark.parametrize("kind", ["dense", "transposed", "grouped", "mlp", "experts", "ragged"])
def test_results_keep_their_bits(device, kind):
    step = Step(kind, nn.Recipe(power_of_two=kind == "grouped"), torch.bfloat16)
    expected = step.results()
    gather(step)
    assert_all_same(step.results(), expected)
    with torch.no_grad():
        assert_all_same([step.forward()], expected[:1])


@pytest.mark.parametrize("kind", ["dense", "grouped", "ragged"])
def test_products_get_the_strides_that_their_plans_depend_on(device, kind, monkeypatch):
    name, strides = "gemm" if kind == "dense" else "grouped_gemm", []
    step, product = Step(kind), getattr(octile, name)

    def spy(a, b, *arguments, **options):
        strides.append(b[0].stride()[-2:])
        return product(a, b, *arguments, **options)

    monkeypatch.setattr(octile, name, spy)
    step.results()
    expected = strides.copy()
    gather(step)
    step.results()
    assert strides == 2 * expected


def test_it_is_compiled_and_captured(gpu):
    torch.compiler.reset()
    step = Step("dense", dtype=torch.bfloat16)
    expected = step.results()
    gather(step)
    graph, results = captured(step.results)
    graph.replay()
    assert_all_same(results, expected)
    assert_all_same(step.results(torch.compile(step.layer, fullgraph=True)), expected)
