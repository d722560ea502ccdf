"""Living inside a process: import, threads, streams, graphs and memory."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import octile
from cases.case import run_together
from cases.operations import OPERATIONS, plain_case
from driver import copy_early, copy_late, green_stream
from octile._runtime import planner
from oracle import product
from support import assert_same, integers, per_block, per_row


def run_script(source, **environment):
    """Runs in a fresh process, where this folder's modules can be imported."""
    subprocess.run(
        [sys.executable, "-B", "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parent,
        env={**os.environ, **environment},
        check=True,
        timeout=120,
    )


def test_import_writes_nothing_and_survives_a_fork(device, tmp_path):
    run_script(
        f"""
        import os, sys
        import octile, oracle, support, torch
        assert not os.listdir(os.environ["HOME"])
        assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ
        if os.fork() == 0:
            with torch.device("{device}"):
                a, b = support.per_row(4, 128), support.per_block(8, 128)
            support.assert_same(octile.gemm(a, b), oracle.product(a, b))
        else:
            sys.exit(os.wait()[1] != 0)
        """,
        HOME=str(tmp_path),
    )


def test_capture_as_the_first_call(gpu):
    run_script("""
        import torch
        from cases.operations import OPERATIONS, plain_case
        cases = [plain_case(operation) for operation in OPERATIONS]
        memories = [case.image.cuda() for case in cases]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for case, memory in zip(cases, memories):
                case.bound_to(memory)()
        graph.replay()
        for case, memory in zip(cases, memories):
            case.memory.check(case.image, memory.cpu())
    """)


def test_calls_from_new_threads(back_end):
    cases = [plain_case(operation) for operation in OPERATIONS]
    memories = [case.image.to(back_end, copy=True) for case in cases]
    calls = [case.bound_to(memory) for case, memory in zip(cases, memories, strict=True)]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call(), calls))
    for case, memory in zip(cases, memories, strict=True):
        case.memory.check(case.image, memory.cpu())


def test_the_current_stream_is_used(gpu):
    a, b = per_row(4, 256), per_block(128, 256)
    late = torch.zeros_like(a[0])
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        late.copy_(a[0])
        result = octile.gemm((late, a[1]), b)
    torch.cuda.synchronize()
    assert_same(result, product(a, b))


def test_two_streams_on_a_split_k_shape(gpu):
    cases = [(per_row(8, 7168), per_block(576, 7168)) for _ in range(2)]
    streams, results = [torch.cuda.Stream() for _ in cases], [[], []]
    torch.cuda.synchronize()
    for _ in range(100):
        for stream, case, collected in zip(streams, cases, results, strict=True):
            with torch.cuda.stream(stream):
                collected.append(octile.gemm(*case))
    assert planner.last_plan().k_splits > 1
    torch.cuda.synchronize()
    for case, collected in zip(cases, results, strict=True):
        assert_same(torch.stack(collected), product(*case).expand(100, -1, -1))


def test_tensors_on_a_device_that_is_not_current(gpu_back_end):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run_together([plain_case(operation) for operation in OPERATIONS], "cuda:1")
    assert torch.cuda.current_device() == 0


def old_and_new(operation):
    """Two cases that differ in their values and routing, so that either fits the other's call."""
    old, new = plain_case(operation, groups=6, seed=1), plain_case(operation, groups=6, seed=2)
    assert old.memory.places == new.memory.places
    return old, new


@pytest.mark.parametrize("operation", OPERATIONS)
def test_inputs_that_the_previous_kernel_writes_late(gpu_back_end, operation):
    old, new = old_and_new(operation)
    memory, update = old.image.to(gpu_back_end), new.image.to(gpu_back_end)
    call = old.bound_to(memory)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call()  # a first call plans and allocates, which could outlast the delay
        copy_late(memory, update)
        call()
    torch.cuda.synchronize()
    new.memory.check(new.image, memory.cpu())


def test_a_late_write_is_missed_by_weights_that_are_said_to_be_constant(gpu):
    """Without this, the test above could pass only because the kernels never overlap."""
    a, new_weights = integers(4, 128), integers(128, 128)
    attempts = [(integers(128, 128), torch.empty(4, 128)) for _ in range(10)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for weights, out in attempts:
            copy_late(weights, new_weights)
            octile.gemm(a, weights, out=out, constant_weights=True)
    torch.cuda.synchronize()
    expected = product((a, None), (new_weights, None))
    assert any((out != expected).any() for _, out in attempts)


def test_a_chain_of_dependent_launches(gpu):
    """Each kernel reads what the one before wrote, into buffers that are used again and again."""
    weights = octile.quantize(torch.randn(1024, 1024) / 32, (128, 128))
    start = torch.randn(16, 1024).bfloat16()

    def run(pdl):
        x, quantized = start.clone(), octile.quantize(start)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(30):
                octile.quantize(x, out=quantized, pdl=pdl)
                octile.gemm(quantized, weights, out=x, pdl=pdl, constant_weights=pdl)
        graph.replay()
        return x.clone()

    assert_same(run(pdl=True), run(pdl=False))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_two_graphs_replay_at_once_with_new_values_and_routing(gpu_back_end, operation):
    cases = old_and_new(operation)
    memories = [case.image.to(gpu_back_end) for case in cases]
    graphs, streams = [torch.cuda.CUDAGraph() for _ in cases], [torch.cuda.Stream() for _ in cases]
    for case, memory, graph in zip(cases, memories, graphs, strict=True):
        with torch.cuda.graph(graph):
            case.bound_to(memory)()
    for contents in (cases[::-1], cases):
        for case, memory in zip(contents, memories, strict=True):
            memory.copy_(case.image)
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for case, memory in zip(contents, memories, strict=True):
            case.memory.check(case.image, memory.cpu())


def test_a_list_in_a_graph(gpu):
    a, b = [per_row(5, 100), per_row(200, 256)], [per_block(40, 100), per_block(128, 256)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = octile.gemm_list(a, b)
    for _ in range(2):
        a[0][0].copy_(integers(5, 100))
        graph.replay()
        for result, left, right in zip(results, a, b, strict=True):
            assert_same(result, product(left, right))


@pytest.mark.parametrize("m", [1, 4096])
def test_aligned_operands_need_no_memory(gpu, m):
    a, b, out = per_row(m, 7168), per_block(576, 7168), torch.empty(m, 576)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    octile.gemm(a, b, out=out)
    assert torch.cuda.max_memory_allocated() == before


def long_product(out, pdl):
    a, b = integers(1, 2**17), integers(8, 2**17)
    octile.gemm(a, b, out=out, batch_invariant=True)
    plan = planner.last_plan()._replace(handover_blocks=2**10)  # hands over at its first block

    def run():
        with planner.forced(plan):
            octile.gemm(a, b, out=out, batch_invariant=True, pdl=pdl)

    return run


def long_sum(out, pdl):
    y, rows = torch.ones(256, 8), torch.arange(256).int()[None]
    return partial(octile.moe_combine, y, rows, torch.ones(1, 256), out=out, pdl=pdl)


@pytest.mark.parametrize("pdl", [False, True])
@pytest.mark.parametrize("make_call", [long_product, long_sum])
def test_the_next_kernel_starts_early_only_with_pdl(gpu, make_call, pdl):
    out, seen = torch.empty(1, 8), torch.empty(20, 8)
    call = make_call(out, pdl)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for attempt in seen:
            out.fill_(torch.nan)
            torch.cuda._sleep(2_000_000)  # so that both launches are queued
            call()
            copy_early(attempt, out)
    torch.cuda.synchronize()
    assert seen.isnan().any() == pdl


@pytest.mark.parametrize(("sms", "is_fine_grained"), [(12, False), (16, True), (2, True)])
def test_a_stream_with_a_part_of_the_gpu(gpu_back_end, sms, is_fine_grained):
    cases = [plain_case(operation) for operation in OPERATIONS]
    cases += [
        plain_case("dense", m=8, n=64, k=7168),  # splits K
        plain_case("indices", m=9000, n=8, k=16),  # finds its runs with a cluster
        plain_case("moe", m=5000, n=16, k=16),  # sorts with one
    ]
    run_together(cases, gpu_back_end)
    with torch.cuda.stream(green_stream(sms, is_fine_grained)):
        run_together(cases, gpu_back_end)
    run_together(cases, gpu_back_end)
