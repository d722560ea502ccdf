"""Memory stays flat over many calls, and time and scratch memory follow the work.

OCTILE_TEST_CALLS sets how many calls are made.
"""

import ctypes
import gc
import itertools
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import octile
from support import int32, integers, per_block, per_row

CALLS = int(os.environ.get("OCTILE_TEST_CALLS", "5000"))
# A thread remembers this many plans.
MOST_PLANS, BYTES_PER_PLAN = 2**17, 256


class MallocInfo(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]


def heap_bytes():
    """What malloc has handed out. Unlike the resident size, it shows a leak of a few bytes."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    counters = mallinfo().counters
    mapped, in_arenas = counters[4], counters[7]
    return mapped + in_arenas


def bytes_on_the_gpu(device):
    """In tensors, and outside torch's allocator unless other processes may share the GPU."""
    if device != "cuda":
        return 0, 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    elsewhere = total - free - torch.cuda.memory_reserved()
    return torch.cuda.memory_allocated(), 0 if "PYTEST_XDIST_WORKER" in os.environ else elsewhere


def calls_of_changing_shape(device):
    """Returns a function that makes call number i. New shapes keep coming, one in fifty calls."""
    with torch.device(device):
        x, a = torch.randn(64, 128).bfloat16(), per_row(64, 128)
        b, experts, down = per_block(128, 128), per_block(2, 16, 128), per_block(2, 128, 8)
        ids, mix = torch.randint(0, 2, (64, 2)).int(), torch.rand(64, 2)
        ends = int32([0, 64])
    views = [(x[:m], (a[0][:m], a[1][:m]), ids[:m], mix[:m], ids[:m, 0]) for m in range(1, 65)]
    weights = [(b[0][:n], b[1]) for n in range(1, 129)]

    def call(number):
        shape = number // 50 + number % 3
        (x, a, ids, mix, indices), b = views[shape % 64], weights[shape // 64 % 128]
        match number % 8:
            case 0:
                octile.quantize_with_transpose(x)
            case 1:
                octile.grouped_gemm(a, experts, indices=indices)
            case 2:
                octile.grouped_wgrad(a, b, offsets=ends)
            case 3:
                octile.gemm_list([a, a], [b, b])
            case 4:
                octile.moe(x, experts, down, ids, mix)
            case _:
                octile.gemm(a, b)

    return call


def test_many_calls_leave_memory_flat(back_end):
    call = calls_of_changing_shape(back_end)
    for number in range(5000):  # fills the allocators, the driver's queues and the first plans
        call(number)
    tensors_before, driver_before = bytes_on_the_gpu(back_end)
    heap_before, objects_before = heap_bytes(), sys.getallocatedblocks()
    for number in range(5000, 5000 + CALLS):
        call(number)
    tensors, driver = bytes_on_the_gpu(back_end)
    assert tensors <= tensors_before
    assert driver - driver_before <= 2**22
    new_plans = min(3 * CALLS // 50, MOST_PLANS)
    slack = 2**20 if back_end == "cuda" else 2**15  # the driver has pools of its own
    assert heap_bytes() - heap_before < new_plans * BYTES_PER_PLAN + slack
    assert sys.getallocatedblocks() - objects_before < 200


def multiply_many_shapes():
    """20,480 of them."""
    tokens, weights = per_row(16, 0)[0], per_block(16, 0)[0]
    for m, n in itertools.product(range(1, 17), repeat=2):
        call = partial(octile.gemm, tokens[:m], weights[:n], out=torch.empty(m, n))
        for num_sms in range(1001, 1081):
            call(num_sms=num_sms)


def test_known_shapes_are_not_planned_again():
    """`BoundedCache`, whose own tests go past its capacity, holds the plans."""
    script = "import test_growth as t; t.multiply_many_shapes(); t.multiply_many_shapes()"
    done = subprocess.run(
        [sys.executable, "-B", "-c", script],
        cwd=Path(__file__).parent,
        env=os.environ | {"OCTILE_LOG_PLANS": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.count("(estimated)") == 20_480


def test_a_remembered_plan_is_small():
    before = heap_bytes()
    multiply_many_shapes()
    assert heap_bytes() - before < 20_480 * BYTES_PER_PLAN


def _grouped(routing, groups, rows, real_rows, width):
    """`groups` of `rows` each, of which the first `real_rows` in all are in use."""
    total = groups * rows
    a, b = per_row(total, width), per_block(groups, width, width)
    ends = (torch.arange(1, groups + 1) * rows).clamp(max=real_rows)
    if routing == "counts":
        a = tuple(part.unflatten(0, (groups, rows)) for part in a)
    values = {
        "offsets": ends,
        "indices": torch.where(torch.arange(total) < real_rows, torch.arange(total) // rows, -1),
        "counts": ends.diff(prepend=ends.new_zeros(1)),
    }[routing]
    out = torch.empty(*a[0].shape[:-1], width, dtype=torch.bfloat16)
    return partial(octile.grouped_gemm, a, b, out=out, **{routing: values.int()})


def _layer(groups, rows, real_rows, width):
    tokens = torch.arange(groups * rows)[:, None]
    x, ids = torch.randn(len(tokens), width).bfloat16(), torch.where(tokens < real_rows, tokens, -1)
    weights = per_block(groups, 2 * width, width), per_block(groups, width, width)
    return partial(octile.moe, x, *weights, ids // rows, torch.ones(ids.shape), out=x.clone())


def _repacked(groups, rows, real_rows, width):
    a, b = per_row(groups, rows, width - 1), per_block(groups, width, width - 1)
    return partial(octile.gemm, a, b, out=torch.empty(groups, rows, width))


def _list(groups, rows, real_rows, width):
    a, b = per_row(groups, rows, width), per_block(groups, width, width)
    lists = (list(zip(*operand, strict=True)) for operand in (a, b))
    return partial(octile.gemm_list, *lists, out=list(torch.empty(groups, rows, width)))


def _wgrad(groups, rows, real_rows, width):
    ends = (torch.arange(1, groups + 1) * rows).int()
    x = octile.quantize_transposed(torch.randn(groups * rows, width), offsets=ends)
    return partial(octile.grouped_wgrad, x, x, torch.empty(groups, width, width), offsets=ends)


def _transposing(groups, rows, real_rows, width):
    ends = (torch.arange(1, groups + 1) * rows).int()
    return partial(octile.quantize_transposed, torch.randn(groups * rows, width), offsets=ends)


ROUTED = {routing: partial(_grouped, routing) for routing in ("offsets", "indices", "counts")}
WORKLOADS = {
    **ROUTED,
    "moe": _layer,
    "repacked": _repacked,
    "list": _list,
    "wgrad": _wgrad,
    "quantize_transposed": _transposing,
}


def least_seconds(call, device):
    """The least of a few runs, on a clock that leaves out other processes as far as one can."""

    def on_cpu():
        start = time.process_time()
        call()
        return time.process_time() - start

    def on_gpu():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(busy_cycles)  # so that the launches queue up, and host time is left out
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    host_seconds = min(on_cpu() for _ in range(2))
    if device == "cpu":
        return host_seconds
    # Twice the host's time at 2 GHz. process_time may count in ticks of 10 ms.
    busy_cycles = int(4e9 * (host_seconds + 0.01))
    return min(on_gpu() for _ in range(10))


def usual_and_tenfold(workload):
    """The usual size, ten times its rows in each group, and ten times its groups."""
    sizes = ((64, 32), (64, 320), (640, 32))
    return [WORKLOADS[workload](groups, rows, groups * rows, 128) for groups, rows in sizes]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_time_grows_in_proportion(device, workload):
    usual, *tenfold = (least_seconds(call, device) for call in usual_and_tenfold(workload))
    # Far from both the 10 of proportion and the 100 of a square, since machines are noisy.
    assert max(tenfold) < 40 * usual


def _list_into(slices, count):
    a, b = per_row(2, 1), per_block(2, 1)
    outputs = list(slices(torch.empty(2, 2 * count)))
    return partial(octile.GemmList, [a] * count, [b] * count, out=outputs)


def _transposing_rows(count):
    return _transposing(count, 1, count, 1)


def _flat_wgrad(count):
    x, ends = (integers(count), torch.ones(1, count)), torch.arange(1, count + 1).int()
    # One CTA, since each reads all the offsets.
    return partial(octile.grouped_wgrad, x, x, offsets=ends, num_sms=1)


# So little work for each group that finding the groups is what takes the time.
TINY_GROUPS = {
    "list_of_column_slices": partial(_list_into, lambda out: out.split(2, 1)),
    "list_of_interleaved_columns": partial(_list_into, lambda out: out.view(2, 2, -1).unbind(2)),
    "quantize_transposed": _transposing_rows,
    "flat_wgrad": _flat_wgrad,
}


@pytest.mark.parametrize("workload", TINY_GROUPS)
def test_time_on_the_cpu_follows_the_number_of_groups(workload):
    few, many = (least_seconds(TINY_GROUPS[workload](count), "cpu") for count in (600, 60000))
    assert many < 500 * few  # proportion gives 100


@pytest.mark.parametrize("workload", ["quantize_transposed", "flat_wgrad"])
def test_time_on_the_gpu_follows_the_number_of_groups(gpu, workload):
    few, many = (least_seconds(TINY_GROUPS[workload](count), gpu) for count in (2560, 25600))
    assert many < 25 * few  # proportion gives 10, and a square 100


def test_few_rows_in_many_groups_take_little_memory(device):
    x, ends = torch.randn(8, 64), torch.arange(256).clamp(max=8).int()
    assert octile.quantize_transposed(x, offsets=ends).data.shape == (64, 8 * 128)


@pytest.mark.parametrize("workload", ["indices", "moe", "repacked", "list"])
def test_scratch_grows_in_proportion(gpu, workload):
    def scratch_bytes(call):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    usual, *tenfold = map(scratch_bytes, usual_and_tenfold(workload))
    assert 0 < max(tenfold) <= 10.1 * usual


@pytest.mark.parametrize("workload", [*ROUTED, "moe"])
def test_time_follows_the_real_rows(device, workload):
    rows, width = (65536, 2048) if device == "cuda" else (16384, 256)
    full, mostly_padding = (
        least_seconds(WORKLOADS[workload](4, rows // 4, real_rows, width), device)
        for real_rows in (rows, 256)
    )
    assert mostly_padding < full / 2
