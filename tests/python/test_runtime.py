"""Living inside a process: import, threads, streams, graphs and memory."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import octile
from oracle import grouped_product, product
from support import assert_same, int32, integers, per_block, per_row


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
        import octile, oracle, support, torch
        with torch.device("cuda"):
            a, b = support.per_row(4, 4096), support.per_block(128, 4096)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = octile.gemm(a, b)
        graph.replay()
        support.assert_same(out, oracle.product(a, b))
    """)


def test_calls_from_new_threads(device):
    cases = [(per_row(m, 1024), per_block(256, 1024)) for m in (1, 40, 300, 7)]
    outs = [torch.empty(len(a[0]), 256) for a, _ in cases]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case, out: octile.gemm(*case, out=out), cases, outs))
    for case, out in zip(cases, outs, strict=True):
        assert_same(out, product(*case))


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
    assert octile._plans.last_plan().k_splits > 1
    torch.cuda.synchronize()
    for case, collected in zip(cases, results, strict=True):
        assert_same(torch.stack(collected), product(*case).expand(100, -1, -1))


def test_tensors_on_a_device_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.device("cuda:1"):
        a, b = per_row(4, 256), per_block(128, 256)
    assert_same(octile.gemm(a, b), product(a, b))
    assert torch.cuda.current_device() == 0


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


@pytest.mark.parametrize("form", ["offsets", "indices"])
def test_two_graphs_replay_with_new_routing(gpu, form):
    a, b = per_row(300, 256), per_block(4, 256, 256)
    graphs = []
    for _ in range(2):
        routing = torch.zeros(4 if form == "offsets" else 300, dtype=torch.int32)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = octile.grouped_gemm(a, b, **{form: routing})
        graphs.append((graph, routing, out, torch.cuda.Stream()))
    for pair in ([[300, 0, 0, 0], [1, 2, 3, 294]], [[70, 0, 130, 100], [0, 0, 0, 300]]):
        ids = [torch.arange(4).repeat_interleave(int32(sizes)) for sizes in pair]
        for (_, routing, _, _), sizes, rows in zip(graphs, pair, ids, strict=True):
            routing.copy_(int32(sizes).cumsum(0) if form == "offsets" else rows)
        torch.cuda.synchronize()
        for graph, _, _, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for (_, _, out, _), rows in zip(graphs, ids, strict=True):
            assert_same(out, grouped_product(a, b, rows))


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
