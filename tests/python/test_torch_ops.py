"""The registered ops, and the public functions under torch.compile and torch.export."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import octile
from oracle import E4M3
from support import assert_same, int32, integers, per_block, per_row


def flat(m):
    return integers(m * 256), per_row(m, 256)[1]


def moe_in_place(x, *rest):
    return octile.moe(x, *rest, residual=x, out=x, check_routing=True)


# For each case: the op, a function that calls it, and that function's arguments for m rows.
CASES = {
    "gemm": ("gemm", octile.gemm, lambda m: (per_row(m, 256), per_block(40, 256))),
    "gemm with options": (
        "gemm_out",
        lambda a, b, bias, out: octile.gemm(
            a, b, bias, out, accumulate=True, out_scale=0.5, head_splits=(8, 4, 12), num_sms=7
        ),
        lambda m: (per_row(m, 100), per_block(40, 100), torch.ones(40), torch.ones(m, 48)),
    ),
    "gemm with e8m0 scales": (
        "gemm",
        octile.gemm,
        lambda m: (per_row(m, 256), (integers(40, 256), torch.ones(1, 2).to(torch.float8_e8m0fnu))),
    ),
    "e8m0 scales and out": (
        "gemm_out",
        lambda a, b, out: octile.gemm(a, b, out=out),
        lambda m: (
            per_row(m, 256),
            (integers(40, 256), torch.ones(1, 2).to(torch.float8_e8m0fnu)),
            torch.ones(m, 40),
        ),
    ),
    "checked routing": (
        "grouped_gemm",
        lambda a, b, ends: octile.grouped_gemm(a, b, offsets=ends, check_routing=True),
        lambda m: (per_row(m, 256), per_block(2, 40, 256), int32([2, m - 1])),
    ),
    "list with out": (
        "gemm_list_out",
        lambda a, b, out: octile.gemm_list(a, b, out=out),
        lambda m: ([per_row(m, 256)], [per_block(40, 256)], [torch.ones(m, 40)]),
    ),
    "quantize with out": (
        "quantize_out",
        lambda x, out: octile.quantize(x, out=out),
        lambda m: (torch.randn(m, 300), per_row(m, 300)),
    ),
    "gemm to fp8": (
        "gemm",
        lambda a, b, scale: octile.gemm(a, b, out_dtype=E4M3, out_scale=scale),
        lambda m: (integers(3, m, 128), per_block(40, 128), torch.tensor(0.25)),
    ),
    "offsets": (
        "grouped_gemm",
        lambda a, b, ends: octile.grouped_gemm(a, b, offsets=ends, expected_rows=len(a[0]) // 2),
        lambda m: (per_row(m, 256), per_block(2, 40, 256), int32([2, m])),
    ),
    "indices": (
        "grouped_gemm",
        lambda a, b, ids: octile.grouped_gemm(a, b, indices=ids, zero_padding=True),
        lambda m: (per_row(m, 256), per_block(2, 40, 256), int32([1] * (m - 1) + [-1])),
    ),
    "wgrad": (
        "grouped_wgrad",
        lambda a, b, ends: octile.grouped_wgrad(a, b, offsets=ends),
        lambda m: (per_row(m, 256), per_row(40, 256), int32([128, 256])),
    ),
    "flat wgrad": (
        "grouped_wgrad",
        lambda a, b, ends: octile.grouped_wgrad(a, b, offsets=ends),
        lambda m: (flat(m), flat(40), int32([128, 256])),
    ),
    "list": (
        "gemm_list",
        lambda a, b, bias, scale: octile.gemm_list(a, b, [None, bias], out_scale=[2.0, scale]),
        lambda m: (
            [per_row(m, 256), integers(5, 100)],
            [per_block(40, 256), per_block(24, 100)],
            torch.ones(24),
            torch.tensor(0.5),
        ),
    ),
    "quantize": ("quantize", octile.quantize, lambda m: (torch.randn(m, 300),)),
    "quantize weights": (
        "quantize",
        lambda x: octile.quantize(x, (128, 128), power_of_two=True, amax_floor=1e-10),
        lambda m: (torch.randn(m + 256, 300, requires_grad=True),),
    ),
    "transposed": (
        "quantize_transposed",
        octile.quantize_transposed,
        lambda m: (torch.randn(m + 256, 40),),
    ),
    "transposed groups": (
        "quantize_transposed",
        lambda x, ends: octile.quantize_transposed(x, offsets=ends),
        lambda m: (torch.randn(m + 200, 40), int32([100, 150])),
    ),
    "both": (
        "quantize_with_transpose",
        octile.quantize_with_transpose,
        lambda m: (torch.randn(m + 256, 300),),
    ),
    "transposed and gathered": (
        "quantize_transposed",
        lambda x, ends, rows: octile.quantize_transposed(x, offsets=ends, gather=rows),
        lambda m: (torch.randn(m, 40), int32([100, 150]), torch.randint(-1, m, (m + 200,)).int()),
    ),
    "gradient": (
        "quantize_gradient",
        lambda grad, ends: octile.quantize_gradient(grad, offsets=ends),
        lambda m: (torch.randn(m + 200, 300), int32([100, 150])),
    ),
    "column sums alone": (
        "quantize_gradient_out",
        lambda grad, sums: octile.quantize_gradient(grad, out=(None, None, sums)).column_sums,
        lambda m: (torch.randn(m, 300), torch.ones(300)),
    ),
    "activation's gradient": (
        "gate_backward",
        lambda grad, x, ends, mix: octile.gate_backward(grad, x, offsets=ends, row_weights=mix),
        lambda m: (
            torch.randn(m + 200, 256),
            torch.randn(m + 200, 512),
            int32([100, 150]),
            torch.rand(m + 200),
        ),
    ),
    "norm": (
        "rms_norm_quantize",
        octile.rms_norm_quantize,
        lambda m: (torch.randn(m, 300), torch.randn(300)),
    ),
    "add and norm": (
        "add_rms_norm_quantize",
        lambda x, residual, weight: octile.add_rms_norm_quantize(x, residual, weight, 1e-5),
        lambda m: (torch.randn(m, 300), torch.randn(m, 300), torch.randn(300)),
    ),
    "add and norm in place": (
        "add_rms_norm_quantize_out",
        lambda x, weight, pair, residual: octile.add_rms_norm_quantize(
            x, residual, weight, out=(pair, residual)
        ),
        lambda m: (torch.randn(m, 300), torch.randn(300), per_row(m, 300), torch.randn(m, 300)),
    ),
    "activation": ("gate_quantize", octile.gate_quantize, lambda m: (torch.randn(m, 600),)),
    "gated": (
        "gemm",
        lambda a, b: octile.gemm(a, b, gate=octile.Gate(1.702, 1.0, 7.0)),
        lambda m: (per_row(m, 256), per_block(80, 256)),
    ),
    "gated and quantized": (
        "grouped_gemm",
        lambda a, b, ends: octile.grouped_gemm(
            a, b, offsets=ends, gate=octile.Gate(), out_dtype=octile.Quantized
        ),
        lambda m: (per_row(m, 256), per_block(2, 384, 256), int32([2, m])),
    ),
    "moe": (
        "moe",
        octile.moe,
        lambda m: (
            torch.randn(m, 256).bfloat16(),
            per_block(4, 384, 256),
            per_block(4, 256, 192),
            torch.randint(-1, 4, (m, 3)),
            torch.rand(m, 3),
        ),
    ),
    "moe onto its residual": (
        "moe_out",
        lambda x, *rest: moe_in_place(x.clone(), *rest),
        lambda m: (
            torch.randn(m, 256).bfloat16(),
            per_block(4, 384, 256),
            per_block(4, 256, 192),
            torch.randint(-1, 4, (m, 3)),
            torch.rand(m, 3),
        ),
    ),
    "choose": ("moe_choose", lambda x: octile.moe_choose(x, 3), lambda m: (torch.randn(m, 20),)),
    "choose with options": (
        "moe_choose",
        lambda logits, bias, share: octile.moe_choose(
            logits,
            4,
            scoring="sigmoid",
            bias=bias,
            groups=4,
            top_groups=2,
            renormalize=True,
            scale=2.5,
            shared_experts=1,
            shared_weight=share,
        ),
        lambda m: (torch.randn(m, 20).bfloat16(), torch.rand(20), torch.rand(m, 1)),
    ),
    "sort": (
        "moe_sort",
        lambda ids: octile.moe_sort(ids, 5),
        lambda m: (torch.randint(-1, 5, (m, 3)),),
    ),
    "gather": (
        "grouped_gemm",
        lambda a, b, ends, rows: octile.grouped_gemm(a, b, offsets=ends, gather=rows),
        lambda m: (
            per_row(m, 256),
            per_block(2, 128, 256),
            torch.tensor([m, 3 * m]).int(),
            torch.randint(-1, m, (3 * m,)).int(),
        ),
    ),
    "route": (
        "moe_route",
        lambda x, ids: octile.moe_route(x, ids, 5),
        lambda m: (torch.randn(m, 300), torch.randint(0, 5, (m, 3))),
    ),
    "combine": (
        "moe_combine",
        octile.moe_combine,
        lambda m: (torch.randn(2 * m, 40), torch.randint(-1, m, (m, 3)).int(), torch.rand(m, 3)),
    ),
    "dequantize": ("dequantize", octile.dequantize, lambda m: (per_row(m, 300),)),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_all_same(actual, expected):
    for left, right in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (left.dtype, left.requires_grad) == (right.dtype, right.requires_grad)
        assert_same(left, right)


def copied(arguments):
    return tree_map_only(torch.Tensor, torch.clone, arguments)


@pytest.mark.parametrize("case", CASES)
def test_compiles_whole_with_dynamic_m(device, case):
    name, function, make_arguments = CASES[case]
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    # A transposed result is contiguous for multiples of 16, for which torch makes a second graph.
    may_compile = (7, 48) if "transpose" in name else (7,)
    for m in (7, 48, 33, 150, 160):
        arguments = make_arguments(m)
        with torch.compiler.set_stance("default" if m in may_compile else "fail_on_recompile"):
            actual = compiled(*copied(arguments))
        assert_all_same(actual, function(*copied(arguments)))


class OpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "octile":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def same_bits(left, right, **tolerances):
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[left.itemsize]
    return torch.equal(left.view(integer), right.view(integer))


@pytest.mark.parametrize("case", CASES)
def test_opcheck(device, case, monkeypatch):
    # opcheck's schema test looks for mutation with allclose, which torch lacks for float8.
    monkeypatch.setattr(torch, "allclose", same_bits)
    name, function, make_arguments = CASES[case]
    with OpCalls() as seen:
        function(*make_arguments(7))
    [(op, arguments)] = seen.calls
    assert op is getattr(torch.ops.octile, name).default
    # The last check runs a backward pass, which is meant to fail.
    torch.library.opcheck(op, tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))


def test_fake_tensors_get_shapes_and_types():
    with FakeTensorMode():
        x = octile.quantize(torch.empty(3, 5, 300))
        y = octile.gemm(x, octile.quantize(torch.empty(40, 300), (128, 128)))
    assert (x.scales.shape, y.shape, y.dtype) == ((3, 5, 3), (3, 5, 40), torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: octile.quantize_gradient(x), r"grad has shape \[2, 8, 256\]"),
        (lambda x: octile.gate_backward(x[..., :128], x), r"grad has shape \[2, 8, 128\]"),
        (lambda x: octile.moe_sort(x.int(), 4), r"topk_ids has shape \[2, 8, 256\]"),
        (lambda x: octile.gemm(x, x[0, 0].to(E4M3)), r"b has shape \[256\]"),
    ],
)
def test_compiling_names_a_tensor_of_the_wrong_rank(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(call, backend="eager", fullgraph=True, dynamic=True)(torch.ones(2, 8, 256))


def test_export(device):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return octile.gemm(octile.quantize(x), octile.quantize(weight, (128, 128))).relu()

    weight, x = torch.randn(40, 256), torch.randn(77, 256)
    rows = ({0: torch.export.Dim.DYNAMIC}, None)
    exported = torch.export.export(Layer(), (torch.randn(5, 256), weight), dynamic_shapes=rows)
    assert_same(exported.run_decompositions().module()(x, weight), Layer()(x, weight))


def test_an_empty_list_compiles():
    run = torch.compile(
        lambda x: (x + 1, octile.gemm_list([], [])), fullgraph=True, backend="eager"
    )
    assert run(torch.zeros(1))[1] == []
