"""A grouped layer's bias gradient: its value, and the order of its sums."""

import pytest
import torch

from octile import nn
from support import assert_same, int32, integers


def bias_gradient(ends, grad):
    layer = nn.GroupedLinear(len(ends), 8, grad.shape[1], bias=True)
    y = layer(torch.ones(len(grad), 8, dtype=grad.dtype), int32(ends))
    return torch.autograd.grad(y, layer.bias, grad)[0]


@pytest.mark.parametrize(
    ("ends", "meant"),
    [
        ([0, 1, 128, 128, 129, 600, 700], None),
        ([256, 512], None),
        ([-5, 300, 200, 2**31 - 1, 0], [0, 300, 300, 700, 700]),
    ],
)
def test_each_group_gets_the_rows_that_its_product_had(device, ends, meant):
    grad = integers(700, 5, dtype=torch.bfloat16) + 64  # the sums do not fit in BF16
    groups = grad.double().tensor_split(meant or ends)[:-1]
    assert_same(bias_gradient(ends, grad), torch.stack([rows.sum(0) for rows in groups]))


def test_a_nan_stays_in_its_group_and_column(device):
    grad = torch.ones(300, 2)
    grad[130, 1] = grad[290:] = torch.nan
    expected = torch.tensor([[130, 130], [1, torch.nan], [159, 159]])
    assert_same(bias_gradient([130, 131, 290], grad), expected)


def test_a_long_group_is_not_one_running_sum(device):
    """Added to the first row one at a time, each of the others would be rounded away."""
    grad = torch.ones(4096, 1)
    grad[0] = 2**24
    assert bias_gradient([4096], grad).item() >= 2**24 + 4096 - 128


def test_every_run_gives_the_same_bits(gpu):
    ends, grad = [5000, 5000, 5001, 20000], torch.randn(20000, 200)
    first = bias_gradient(ends, grad)
    for _ in range(10):
        assert_same(bias_gradient(ends, grad), first)
