"""Weight gradients that are added straight into a trainer's FP32 buffer."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from octile import nn
from support import assert_near, assert_same
from training_support import Step, captured

RECIPE = nn.Recipe(main_grad=True)


def manage(weight):
    """Does what Megatron's DistributedDataParallel does. Returns the flags that it finds."""
    weight.main_grad, weight.grad_added_to_main_grad = torch.zeros(weight.shape), False
    flags = []

    def collect(weight):
        assert weight.grad is not None
        flags.append(weight.grad_added_to_main_grad)
        if not weight.grad_added_to_main_grad:
            weight.main_grad.add_(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(collect)
    return flags


def managed_step(kind="dense", recipe=RECIPE, dtype=torch.float32):
    """Also the first weight's ordinary gradient, and its flags."""
    step = Step(kind, recipe, dtype)
    expected = step.results()[2].clone()
    return step, expected, manage(step.weights[0])


@pytest.mark.parametrize("in_bf16", [False, True])
@pytest.mark.parametrize("kind", ["dense", "transposed", "grouped", "mlp", "experts", "ragged"])
def test_micro_batches_add_up(device, kind, in_bf16):
    step, expected, flags = managed_step(kind, RECIPE._replace(bf16_weight_gradient=in_bf16))
    step.weights[0].main_grad.copy_(expected)
    with nn.quantize_weights_once():
        step.results(), step.results()
    assert_near(step.weights[0].main_grad, 3 * expected, 1e-5)
    assert flags == [kind != "ragged"] * 2  # the zeros of two products are joined, and added


def test_a_bf16_weights_gradient_is_never_rounded(device):
    step, rounded, _ = managed_step(dtype=torch.bfloat16)
    step.results()
    exact = step.exact()[2]
    assert (rounded - exact).norm() > 1e-3 * exact.norm()
    assert_near(step.weights[0].main_grad, exact, 5e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_adds_once(device, reentrant):
    step, expected, flags = managed_step()
    step.results(functools.partial(checkpoint, step.layer, use_reentrant=reentrant))
    assert_near(step.weights[0].main_grad, expected, 1e-5)
    assert flags == [True]


def test_another_use_of_the_weight_is_not_lost(device):
    step, expected, flags = managed_step()
    step.results()
    ((step.forward() * step.grad).sum() + step.weights[0].sum()).backward()
    assert_near(step.weights[0].main_grad, 2 * expected + 1, 1e-5)
    assert flags == [True, False]


def test_a_hook_gets_the_gradient_and_may_change_it(device):
    step, expected, _ = managed_step()
    step.results()
    step.weights[0].register_hook(lambda grad: 2 * grad)
    step.results()
    assert_near(step.weights[0].main_grad, 3 * expected, 1e-5)


def test_asking_for_a_gradient_adds_nothing(device):
    step, expected, _ = managed_step()
    torch.autograd.grad(step.forward(), step.x, step.grad)
    assert_same(torch.autograd.grad(step.forward(), step.weights, step.grad)[0], expected)
    assert not step.weights[0].main_grad.any()


def test_compiled_and_eager_micro_batches_mix(device):
    torch.compiler.reset()
    step, expected, flags = managed_step()
    compiled = torch.compile(step.layer, backend="aot_eager", fullgraph=True)
    step.results(), step.results(compiled), step.results()
    assert_near(step.weights[0].main_grad, 3 * expected, 1e-5)
    assert flags == [True, False, True]


def test_a_buffer_of_another_type_or_no_recipe_leaves_it_to_the_trainer(device):
    for recipe, dtype in [(RECIPE, torch.float64), (None, torch.float32)]:
        step, expected, flags = managed_step(recipe=recipe)
        step.weights[0].main_grad = step.weights[0].main_grad.to(dtype)
        step.results()
        assert_same(step.weights[0].main_grad.float(), expected)
        assert flags == [False]


def test_a_copy_has_a_gradient_of_its_own(device):
    step, expected, _ = managed_step()
    step.results()
    step.forward(twin := copy.deepcopy(step.layer)).backward(step.grad)
    assert_same(twin.weight.grad, expected)
    assert_near(step.weights[0].main_grad, expected, 1e-5)


def test_a_graph_adds_on_each_replay(gpu):
    step, expected, _ = managed_step("grouped")
    graph, _ = captured(step.results)
    step.weights[0].main_grad.zero_()
    graph.replay(), graph.replay()
    assert_near(step.weights[0].main_grad, 2 * expected, 1e-5)


def test_half_a_convention_is_refused(device):
    step = Step("dense", RECIPE)
    step.layer.weight.main_grad = torch.zeros(3)
    with pytest.raises(RuntimeError, match="no grad_added_to_main_grad"):
        step.forward()
    step.layer.weight.grad_added_to_main_grad = False
    with pytest.raises(ValueError, match=r"main_grad is \[3\].*like its weight, \[140, 132\]"):
        step.forward()
