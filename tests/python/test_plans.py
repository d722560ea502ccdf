"""Every compiled kernel, forced in turn, in every cluster shape."""

import itertools

import pytest
import torch

import octile
from octile._runtime import planner
from oracle import grouped_product, product
from support import (
    OUTPUT_DTYPES,
    Guarded,
    assert_same,
    int32,
    integers,
    one_plan_of_each_kind,
    per_block,
    per_row,
    unsplit_plans,
)

DENSE_KERNELS = [
    pytest.param(index, id=f"{index}_{kernel.layout}_{kernel.tile_rows}x{kernel.tile_cols}")
    for index, kernel in enumerate(planner.kernels())
    if not kernel.is_list and kernel.epilogue == "plain" and kernel.layout != "quantizing"
]


def weights_for(kernel, *shape):
    needs_blocks = planner.kernels()[kernel].layout in ("per_block", "side_by_side")
    return (per_block if needs_blocks else per_row)(*shape)


def buffers_of(kernel):
    layout, rows, cols, *_ = planner.kernels()[kernel]
    is_large = {"per_block": rows > 64 and cols > 64, "side_by_side": cols > 128}.get(layout)
    return [planner.ONE_SLOT, planner.WHOLE_TILE] + ([planner.FOR_FEEDER] if is_large else [])


def plans_of(kernel, run):
    plans = [plan for plan in one_plan_of_each_kind(run) if plan.kernel == kernel]
    assert plans
    return plans


def check_every_cluster_shape(kernel, *batches):
    """Three ragged tiles each way, so that a cluster hangs over both edges."""
    _, rows, cols, *_ = planner.kernels()[kernel]
    a, b = per_row(*batches, 2 * rows + 5, 1040), weights_for(kernel, *batches, 2 * cols + 24, 1040)
    expected = product(a, b)
    plans = plans_of(kernel, lambda: octile.gemm(a, b))
    assert {(1, 1), (2, 1), (1, 2), (2, 2)} <= {
        (plan.cluster_rows, plan.cluster_cols) for plan in plans
    }
    for plan in plans:
        output = Guarded(*expected.shape, dtype=torch.float32)
        with planner.forced(plan):
            octile.gemm(a, b, out=output.out, constant_weights=plan.k_splits % 2 == 0)
        output.check(expected, repr(plan))


@pytest.mark.parametrize("kernel", DENSE_KERNELS)
def test_every_cluster_shape(device, kernel):
    check_every_cluster_shape(kernel)


@pytest.mark.parametrize("kernel", DENSE_KERNELS)
def test_every_cluster_shape_on_batches(gpu, kernel):
    """A single matrix would take the kernel's one-tile form, if it has one."""
    check_every_cluster_shape(kernel, 2)


@pytest.mark.parametrize("kernel", DENSE_KERNELS)
def test_every_epilogue_with_a_cta_to_a_tile(gpu, kernel):
    _, rows, cols, *_ = planner.kernels()[kernel]
    m, n = rows + 37, 2 * cols + 16
    a, b = per_row(m, 512), weights_for(kernel, n, 512)
    bias, old = integers(n, dtype=torch.float16), integers(m, n, dtype=torch.float32)
    exact = product(a, b)
    fused = {"bias": bias, "out_scale": 0.25, "accumulate": True}
    epilogues = [({}, exact), (fused, (exact + bias) / 4 + old), ({"residual": old}, exact + old)]
    plans = itertools.cycle(plans_of(kernel, lambda: octile.gemm(a, b)))
    for dtype, (options, expected) in itertools.product(OUTPUT_DTYPES, epilogues):
        plan, output = next(plans), Guarded(m, n, dtype=dtype)
        assert plan.output_buffer == planner.IN_STAGES
        output.out.copy_(old)
        with planner.forced(plan):
            octile.gemm(a, b, out=output.out, **options)
        output.check(expected, f"{plan!r} {dtype} {list(options)}")


@pytest.mark.parametrize("kernel", DENSE_KERNELS)
def test_every_epilogue_on_one_cluster(device, kernel):
    """With a single cluster and few stages, every ring wraps around many times."""
    _, rows, cols, *_ = planner.kernels()[kernel]
    m, n = 2 * rows + 37, 3 * cols + 16
    a, b = per_row(m, 256), weights_for(kernel, n, 256)
    bias, old = integers(n, dtype=torch.float16), integers(m, n, dtype=torch.float32)
    exact = product(a, b)
    plans = [plan for plan in plans_of(kernel, lambda: octile.gemm(a, b)) if plan.k_splits == 1]
    buffers = buffers_of(kernel)
    for number, dtype in enumerate(OUTPUT_DTYPES):
        plan = plans[number % len(plans)]._replace(clusters=1, stages=2)
        for fused, buffer in itertools.product((False, True), buffers):
            output = Guarded(m, n, dtype=dtype)
            options = {"bias": bias, "out_scale": 0.25, "accumulate": True} if fused else {}
            if fused:
                output.out.copy_(old)
            with planner.forced(plan._replace(output_buffer=buffer)):
                octile.gemm(a, b, out=output.out, **options)
            output.check((exact + bias) / 4 + old if fused else exact, f"{plan!r} {dtype} {fused}")


@pytest.mark.parametrize("kernel", DENSE_KERNELS)
def test_ragged_groups(device, kernel):
    sizes = int32([3, 0, 70, 257, 1, 129, 190, 41, 460])
    ids = torch.arange(len(sizes)).repeat_interleave(sizes)
    a, b = per_row(len(ids), 256), weights_for(kernel, len(sizes), 328, 256)
    ends = sizes.cumsum(0).int()
    expected = grouped_product(a, b, ids)
    buffers = itertools.cycle(reversed(buffers_of(kernel)))
    for plan in plans_of(
        kernel, lambda: octile.grouped_gemm(a, b, offsets=ends, expected_rows=999)
    ):
        for cluster_rows in {1, 2, plan.cluster_rows}:
            usual = plan._replace(clusters=5, cluster_rows=cluster_rows)
            # Three stages leave room for any buffer.
            rebuffered = usual._replace(stages=min(plan.stages, 3), output_buffer=next(buffers))
            for forced in (usual, rebuffered):
                output = Guarded(*expected.shape)
                with planner.forced(forced):
                    octile.grouped_gemm(a, b, out=output.out, offsets=ends)
                output.check(expected, repr(forced))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float16])
def test_every_list_kernel(device, dtype):
    shapes = [(300, 264, 400), (5, 640, 128), (700, 131, 64), (64, 128, 0), (513, 384, 256)]
    a = [(integers(m, k, dtype=dtype), None) for m, _, k in shapes]
    b = [(integers(n, k, dtype=dtype), None) for _, n, k in shapes]
    plans = one_plan_of_each_kind(lambda: octile.gemm_list(a, b))
    assert {plan.kernel for plan in plans} == {
        index
        for index, kernel in enumerate(planner.kernels())
        if kernel.is_list and f"torch.{kernel.operands}" == str(dtype)
    }
    for plan in plans:
        outputs = [Guarded(m, n) for m, n, _ in shapes]
        with planner.forced(plan._replace(clusters=3)):
            octile.gemm_list(a, b, out=[output.out for output in outputs])
        for output, left, right in zip(outputs, a, b, strict=True):
            output.check(product(left, right), repr(plan))


@pytest.mark.parametrize("b_rows", [1, 128])
def test_batch_invariant_plans_agree_to_the_bit(device, b_rows):
    a = octile.quantize(torch.randn(300, 640))
    b = octile.quantize(torch.randn(300, 640), (b_rows, 128))
    bias = torch.randn(300)

    def run():
        return octile.gemm(a, b, bias, out_dtype=torch.float32, batch_invariant=True)

    expected = run()
    plans = one_plan_of_each_kind(run)
    assert plans == unsplit_plans(run)
    for plan in plans:
        with planner.forced(plan):
            assert_same(run(), expected, repr(plan))


def test_an_illegal_plan_is_refused(device):
    a, b = per_row(4, 1024), per_block(64, 1024)
    split = next(p for p in one_plan_of_each_kind(lambda: octile.gemm(a, b)) if p.k_splits > 1)
    with planner.forced(split), pytest.raises(ValueError, match="not legal"):
        octile.gemm(a, b, batch_invariant=True)
