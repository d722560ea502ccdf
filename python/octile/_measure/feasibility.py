"""Refuses a shape that the library or the device's memory cannot take, before anything is built."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

from octile._measure import glue, workloads
from octile._measure.shape import LAYERS, AnyShape, BlockShape, Shape, TrainShape
from octile._operands import BLOCK, ceil_div
from octile._runtime.native import limits, most_tiles

# Each group's right answer is a tensor of its own, and none takes less than this.
_LEAST_TENSOR_BYTES = 512


class _Tensors(NamedTuple):
    """A workload's, each as its rows in all groups and its columns."""

    a: tuple[int, int]
    b: tuple[int, int]
    out: tuple[int, int]
    tiles: int
    real_outputs: int  # those that are not padding
    largest_group: tuple[int, int, int]  # the M, N and K of its product


def _tensors(shape: Shape) -> _Tensors:
    """As `workloads` lays them out."""
    op, groups, m, n, k = shape
    tiles = groups * most_tiles(m, n)
    if op == "k_grouped":
        sizes = workloads.group_sizes(groups, k)
        width, outputs = sum(sizes) + groups * BLOCK, groups * m * n
        return _Tensors((m, width), (n, width), (groups * m, n), tiles, outputs, (m, n, max(sizes)))
    rows = real_rows = groups * m
    if op in ("masked", "contiguous", "gated"):
        sizes = workloads.group_sizes(groups, m)
        real_rows, m = sum(sizes), max(sizes)
        if op == "masked":
            capacity = workloads.masked_capacity(shape.m)
            rows, tiles = groups * capacity, groups * most_tiles(capacity, n)
        elif op == "contiguous":  # by indices, where each row could be a tile's only one
            rows = sum(ceil_div(size, BLOCK) * BLOCK for size in sizes)
            tiles = rows * most_tiles(1, n)
        else:
            rows, tiles = real_rows, groups * most_tiles(1, n) + most_tiles(real_rows, n)
    weight_rows = 2 * n if op == "gated" else n
    return _Tensors(
        (rows, k), (groups * weight_rows, k), (rows, n), tiles, real_rows * n, (m, weight_rows, k)
    )


def _products(shape: AnyShape) -> list[Shape]:
    if isinstance(shape, BlockShape):
        return shape.products()
    if isinstance(shape, TrainShape):
        _, tokens, _, hidden, width, top_k = shape
        layers = (2 * width, hidden), (hidden, width)
        return [Shape("dense", 1, tokens * top_k, n, k) for n, k in layers]
    if shape.op not in LAYERS:
        return [shape]
    _, experts, tokens, width, hidden = shape
    rows = ceil_div(tokens * min(workloads.LAYER_TOP_K, experts), experts)
    layers = (2 * width, hidden), (hidden, width)
    return [Shape("contiguous", experts, rows, n, k) for n, k in layers]


def require_within_limits(shape: AnyShape) -> None:
    most = limits()

    def require(count: int, what: str, limit: int) -> None:
        if count > limit:
            raise ValueError(
                f"{shape} is out of range: it has {count} {what}, and at most {limit} are "
                "supported; choose a smaller shape"
            )

    if isinstance(shape, BlockShape):
        require(shape.tokens, "tokens", glue.MOST_ROWS)
        require(shape.hidden, "hidden columns", glue.MOST_NORMED_COLUMNS)
    elif isinstance(shape, TrainShape):
        require(shape.experts, "groups", most.max_groups)
    elif shape.op != "batched":
        require(shape.groups, "groups", most.max_groups)
    require(max(shape[1:]), "rows or columns", most.max_extent)
    for tensors in map(_tensors, _products(shape)):
        require(max(*tensors.a, *tensors.b), "rows or columns in a tensor", most.max_extent)
        require(tensors.tiles, "tiles", most.max_extent)


def _quantized_bytes(rows: int, columns: int) -> int:
    return rows * (columns + 4 * ceil_div(columns, BLOCK))


def _product_bytes(shape: Shape, on_gpu: bool) -> tuple[int, int]:
    """What a workload and its right answers keep, and the most that is needed besides."""
    tensors = _tensors(shape)
    a, b = _quantized_bytes(*tensors.a), _quantized_bytes(*tensors.b)
    out_element = {"wgrad": 4, "k_grouped": 4, "gated": 1, "list": 1}.get(shape.op, 2)
    out = tensors.out[0] * tensors.out[1] * out_element
    packed_a = _quantized_bytes(tensors.real_outputs // shape.n, shape.k)
    kept = a + b * (1 + on_gpu * workloads.extra_copies(b)) + out
    kept += packed_a * (shape.op == "contiguous")
    answers = 4 * tensors.real_outputs + shape.groups * _LEAST_TENSOR_BYTES

    # Operands are drawn in bfloat16, and `check` holds three float32 forms of a group's matrix.
    drawing = 2 * max(a, b)
    m, n, k = tensors.largest_group
    operand = 8 if shape.op == "list" else 12  # a list's scales are single numbers
    checking = max(operand * m * k, 4 * m * k + operand * n * k, 12 * m * n)
    if shape.op == "gated":
        checking = max(checking, 4 * tensors.real_outputs + 6 * m * n)
    return kept + answers, max(drawing - answers, checking)


def _training_bytes(shape: TrainShape) -> int:
    """Roughly: the weights, their FP8 forms and two sets of gradients, and a step's rows."""
    _, tokens, experts, hidden, width, top_k = shape
    token_bytes = 12 * hidden + top_k * 16 * (hidden + width)
    return (30 * experts + 16) * hidden * width + tokens * token_bytes


def bytes_needed(shape: AnyShape, on_gpu: bool) -> int:
    """About the most memory that building and checking the shape takes at one time."""
    if isinstance(shape, TrainShape):
        return _training_bytes(shape)
    kept, passing = zip(*(_product_bytes(each, on_gpu) for each in _products(shape)), strict=True)
    return int(sum(kept) + max(passing))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # Unlike sysconf's figure, it counts the page cache, which gives way.
    [kibibytes] = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    return int(kibibytes) * 1024


def require_memory(what: object, needed_bytes: int, device: torch.device) -> None:
    if needed_bytes > (free := free_bytes(device)):
        raise ValueError(
            f"{what} needs about {needed_bytes / 1e9:,.1f} GB of memory, but {device} has "
            f"{free / 1e9:,.1f} GB free; choose a smaller size"
        )


def require_feasible(shape: AnyShape, device: torch.device) -> None:
    require_within_limits(shape)
    require_memory(shape, bytes_needed(shape, device.type == "cuda"), device)
