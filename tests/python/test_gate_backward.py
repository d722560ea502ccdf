"""The backward pass through an activation, on values that have no exact answer."""

import pytest
import torch

import octile
import oracle
from octile import Gate
from support import assert_near, assert_same, int32

GATES = [
    Gate(),
    Gate(1.702, 1.0, 2.0),
    Gate(activation="gelu_tanh"),
    Gate(beta=-0.5, limit=1.5, activation="gelu_tanh"),
    Gate(limit=2.0, activation="relu2"),
]


def inputs(gate, rows=200, columns=256, dtype=torch.float32):
    parts = 1 if gate.activation == "relu2" else 2
    grad, x = torch.randn(rows, columns), 2 * torch.randn(rows, parts * columns)
    return grad.to(dtype), x.to(dtype), torch.randn(rows)


@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_activation_s_derivative(device, gate, dtype):
    grad, x, weights = inputs(gate, dtype=dtype)
    (direct, transposed, sums), activation, dots = octile.gate_backward(
        grad, x, gate, row_weights=weights
    )
    *exact, exact_dots = oracle.gate_gradients(grad, x, gate, weights)
    x_grad, hidden = (each.to(dtype) for each in exact)
    # What is left is the rare value that its last bit tips to the next number.
    for actual, values in ((direct, x_grad), (transposed, x_grad.T), (activation, hidden.T)):
        assert_near(oracle.values(actual), oracle.values(oracle.quantize(values)), 0.003)
    assert_near(sums, x_grad.double().sum(0), 3e-4 if dtype == torch.bfloat16 else 1e-5)
    assert_near(dots, exact_dots, 1e-5)


@pytest.mark.parametrize("gate", GATES, ids=str)
def test_the_activation_is_the_forward_pass_s(device, gate):
    """In a symmetric block, a row and a column have the same scale."""
    grad, x, _ = inputs(gate, 128, 128)
    x = torch.cat([part + part.T for part in x.split(128, 1)], 1)
    recomputed = octile.gate_backward(grad, x, gate).activation
    for pair in zip(recomputed, octile.gate_quantize(x, gate), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("gate", GATES[:3], ids=str)
def test_a_saturated_sigmoid_gives_finite_gradients(device, gate):
    x = torch.tensor([-1e6, -200, 200, 1e6]).repeat(1, 64)
    x_grad = octile.gate_backward(torch.ones(1, 128), x, gate).x_grad.column_sums
    assert x_grad.isfinite().all()
    assert not x_grad[x[0] < 0].any()


@pytest.mark.parametrize("gate", GATES, ids=str)
def test_a_nan_shows_in_its_own_blocks_only(device, gate):
    grad, x, _ = inputs(gate)
    x[130, 140] = torch.nan
    (direct, _, sums), activation, dots = octile.gate_backward(grad, x, gate)
    assert dots.isnan().nonzero().tolist() == [[130, 1]]
    assert activation.scales.isnan().nonzero().tolist() == [[140, 1]]
    assert set(direct.scales.isnan().nonzero()[:, 0].tolist()) == {130}
    assert set((sums.isnan().nonzero()[:, 0] % 256).tolist()) == {140}


def test_every_run_gives_the_same_bits(gpu):
    grad, x, weights = inputs(Gate(), 20000, 512, torch.bfloat16)
    options = {"offsets": int32([5000, 5000, 5001, 19990]), "row_weights": weights}

    def run():
        (direct, transposed, sums), activation, dots = octile.gate_backward(grad, x, **options)
        return *direct, *transposed, sums, *activation, dots

    first = run()
    for _ in range(20):
        for pair in zip(run(), first, strict=True):
            assert_same(*pair)


def test_none_skips_all_of_the_input_s_gradient(device):
    grad, x, _ = inputs(Gate())
    expected = octile.gate_backward(grad, x).dots
    out = octile.GateGradients(None, None, torch.empty_like(expected))
    assert torch.equal(octile.gate_backward(grad, x, out=out).dots, expected)


def test_bad_arguments(device):
    grad, x, weights = inputs(Gate())
    for changes, message in [
        ({"grad": grad[:, :200], "x": x[:, :400]}, "columns must be a multiple of 128"),
        ({"x": x[:, :256]}, r"x has shape \[200, 256\]; it must be \[200, 512\]"),
        ({"x": x.bfloat16()}, "x has dtype bfloat16"),
        ({"grad": grad.half(), "x": x.half()}, "grad has dtype float16"),
        ({"row_weights": weights[1:]}, r"row_weights has shape \[199\]; it must be \[200\]"),
        ({"out": ((None, None, None), None, grad[:, :2])}, "dots.*grad"),
    ]:
        with pytest.raises(ValueError, match=f"^gate_backward: .*{message}"):
            octile.gate_backward(**{"grad": grad, "x": x, **changes})
