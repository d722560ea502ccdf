"""The arithmetic and the verdict of tools/engines. Its engines need a GPU."""

import pytest
import torch

pytest.importorskip("transformers")

from tools.engines.arm import busy_us
from tools.engines.compare import report
from tools.engines.models import logit_error


def test_overlapping_kernels_count_once():
    spans = [(20, 25, "a"), (0, 10, "a"), (2, 4, "inside"), (8, 12, "b")]
    assert busy_us(spans) == {"a": 15, "b": 2}


def test_the_logit_error_ignores_a_shift_of_each_row():
    logits = torch.tensor([[1.0, -1.0], [3.0, 5.0]])
    assert logit_error(logits.log_softmax(-1), logits) < 1e-6
    assert logit_error(1.5 * logits, logits) == pytest.approx(0.5)


def arm(times, log=(), **others):
    steps = {str(index): {"us": us} for index, us in enumerate(times)}
    facts = {"gpu": "H100", "vllm": "0", "flashinfer": False, "ready_s": 1}
    return facts | {"steps": steps, "log": list(log), **others}


def test_the_verdict(capsys):
    stock, log = arm([400, 100], logit_error=0.05), ["Octile 0 serves linear layers: 4."]
    assert report("dense", stock, arm([100, 100], log, logit_error=0.04))
    assert "geometric mean 2.00" in " ".join(capsys.readouterr().out.split())
    assert not report("dense", stock, arm([100, 100], log, logit_error=0.06))
    assert not report("dense", stock, arm([100, 100], logit_error=0.04))
    assert not report("dense", stock, arm([100, 100], log))
    assert not report("dense", stock, {"log": log})


def test_an_engine_that_was_stopped_still_gives_its_logit_error(capsys):
    assert not report("dense", {"log": []}, {"log": [], "logit_error": 0.04})
    assert "logit error nan 0.0400" in " ".join(capsys.readouterr().out.split())
