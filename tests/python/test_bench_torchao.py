"""torchao as a contender in the training benchmark."""

import sys

import pytest
import torch

from octile._bench import torchao_layers
from octile._bench.training import TrainingStep
from octile._measure.shape import parse_train_shape

MODULE = "torchao.prototype.blockwise_fp8_training.linear"
SHAPE = "train_mlp:512x512x512"


def step_and_contenders(shape, device):
    step = TrainingStep(parse_train_shape(shape), torch.device(device))
    return step, torchao_layers.contenders(step.shape, *step.layer.parameters())


def test_its_steps_are_right(gpu_back_end):
    pytest.importorskip(MODULE)
    step, forwards = step_and_contenders(SHAPE, gpu_back_end)
    assert list(forwards) == ["torchao"]
    assert all(step.is_right(forward, step.expected()) for forward in forwards.values())


def test_it_sits_out_what_it_cannot_run(back_end, monkeypatch):
    monkeypatch.setattr(torchao_layers, "_product", object)
    for shape in ("train_mlp:130x128x128", "train_mlp:128x128x64", "train_moe:128x2x128x128x1"):
        assert step_and_contenders(shape, back_end)[1] == {}
    assert bool(step_and_contenders(SHAPE, back_end)[1]) == (back_end == "cuda")


def test_it_need_not_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, MODULE, None)
    assert torchao_layers._product() is None
