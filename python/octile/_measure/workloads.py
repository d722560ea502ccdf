"""A shape's tensors, the right answer, and the calls by which Octile computes it."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import octile
from octile._measure import glue
from octile._measure.shape import Shape
from octile._operands import BLOCK, Quantized, ceil_div

# More than three times an H100's L2, so that no call finds its weights there.
_ROTATED_BYTES = 160e6
# With more, the quantizer that makes a dense product's `a` would dilute the product's time.
_MOST_ROWS_QUANTIZED_IN_FRONT = 256
LAYER_TOP_K = 8  # the experts that each token of a whole layer chooses

SWIGLU = octile.Gate(quantized_apart=False)
"""For gate and up as workloads quantize them: as one matrix."""


def floor_us(moved_bytes: int, products: int) -> float:
    """What an H100's memory (3.2 TB/s, after 1 us) and tensor cores (1400 TFLOPS) allow."""
    return max(1 + moved_bytes / 3.2e6, 2 * products / 1400e6)


class Contender(NamedTuple):
    run: Callable[[int], object]  # takes the index of the weights' copy
    results: Callable[[], list[Tensor]]  # one for each group


@dataclass
class Workload:
    shape: Shape
    a: Quantized
    weights: list[Quantized]  # equal copies
    out: Tensor
    sizes: list[int]  # each group's rows, or its K
    # The (a, b) of each group, and its part of an output like `out`.
    operands: Callable[[], Iterator[tuple[Quantized, Quantized]]]
    parts: Callable[[Tensor], list[Tensor]]
    routing: Tensor | None = None
    octile: dict[str, Contender] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # for Octile's calls
    finish: Callable[[Tensor], Tensor] = lambda sums: sums  # what follows each group's product
    unquantized_a: Tensor | None = None  # from which `glue.quantize` makes `a`, bit for bit
    padded_a: Quantized | None = None  # `a` itself, and rows of zeros up to a multiple of four

    def contender(self, run: Callable[[int], object]) -> Contender:
        """A contender that writes to `out`."""
        return Contender(run, lambda: self.parts(self.out))

    def floor_us(self) -> float:
        op, groups, m, n, k = self.shape
        total = sum(self.sizes)
        if op in ("wgrad", "k_grouped"):  # the output is read and written
            products, moved = m * n * total, (m + n) * total + groups * m * n * 8
        else:
            weights = self.weights[0].data.shape[-2] * k
            products = total * weights
            moved = total * (k + n * self.out.element_size()) + sum(map(bool, self.sizes)) * weights
        return floor_us(moved, products)


def _random(device: torch.device, *sizes: int, block_rows: int = 1) -> Quantized:
    values = torch.randn(sizes, device=device, dtype=torch.bfloat16)
    return octile.quantize(values, (block_rows, BLOCK))


def extra_copies(read_bytes: float) -> int:
    """Of weights on a GPU."""
    return min(int(_ROTATED_BYTES // read_bytes), 255)


def _copies(weights: Quantized, share_read: float = 1) -> list[Quantized]:
    count = extra_copies(weights.data.numel() * share_read) if weights.data.is_cuda else 0
    return [weights] + [Quantized(*(part.clone() for part in weights)) for _ in range(count)]


def group_sizes(groups: int, mean: int, seed: int = 0) -> list[int]:
    draw = random.Random(seed)
    return [max(1, round(mean * draw.uniform(0.7, 1.3))) for _ in range(groups)]


def _int32(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def pick(operand: Quantized, index: int | slice | tuple[int, slice]) -> Quantized:
    return Quantized(operand.data[index], operand.scales[index])


def padded_spans(sizes: list[int]) -> list[slice]:
    """Where groups lie when each starts on a multiple of 128."""
    starts = itertools.accumulate((ceil_div(size, BLOCK) * BLOCK for size in sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


def _fill_as_an_engine_would(a: Quantized) -> Tensor | None:
    """Returns the BF16 rows, if their quantizer is to run in front of the product."""
    rows = torch.randn(a.data.shape, device=a.data.device, dtype=torch.bfloat16)
    if len(rows) > _MOST_ROWS_QUANTIZED_IN_FRONT or glue.obstacle(rows.device):
        octile.quantize(rows, out=a)
        return None
    glue.quantize(rows, a, dependent=False)
    return rows


def _dense(shape: Shape, device: torch.device) -> Workload:
    _, _, m, n, k = shape
    padded_a = glue.new_quantized(glue.padded_rows(m), k, device)
    a = pick(padded_a, slice(m))
    rows = _fill_as_an_engine_would(a)
    b = _copies(_random(device, n, k, block_rows=BLOCK))
    out = a.data.new_empty((m, n), dtype=torch.bfloat16)
    work = Workload(shape, a, b, out, [m], lambda: iter([(a, b[0])]), lambda out: [out])
    work.unquantized_a, work.padded_a = rows, padded_a
    work.octile["octile"] = work.contender(lambda i: octile.gemm(a, b[i], out=out, **work.options))
    return work


def _experts(
    shape: Shape,
    a: Quantized,
    out: Tensor,
    sizes: list[int],
    rows: Sequence[slice | tuple[int, slice]],
) -> Workload:
    experts = _random(out.device, shape.groups, shape.n, shape.k, block_rows=BLOCK)
    b = _copies(experts, sum(map(bool, sizes)) / len(sizes))
    return Workload(
        shape, a, b, out, sizes,
        lambda: ((pick(a, at), pick(b[0], group)) for group, at in enumerate(rows)),
        lambda out: [out[at] for at in rows],
    )  # fmt: skip


def _batched(shape: Shape, device: torch.device) -> Workload:
    """Laid out as attention's `bhr,hdr->bhd`."""
    _, heads, m, n, k = shape
    a = Quantized(*(part.transpose(0, 1) for part in _random(device, m, heads, k)))
    out = a.data.new_empty((m, heads, n), dtype=torch.bfloat16).transpose(0, 1)
    work = _experts(shape, a, out, [m] * heads, [(head, slice(m)) for head in range(heads)])
    work.octile["octile"] = work.contender(
        lambda i: octile.gemm(a, work.weights[i], out=out, **work.options)
    )
    return work


def masked_capacity(mean: int) -> int:
    return ceil_div(2 * mean, BLOCK) * BLOCK


def masked(shape: Shape, device: torch.device, sizes: list[int] | None = None) -> Workload:
    _, groups, m, n, k = shape
    sizes = sizes or group_sizes(groups, m)
    a = _random(device, groups, masked_capacity(m), k)
    out = a.data.new_empty((*a.data.shape[:2], n), dtype=torch.bfloat16)
    work = _experts(shape, a, out, sizes, [(g, slice(size)) for g, size in enumerate(sizes)])
    counts = work.routing = _int32(sizes, device)
    work.octile["octile"] = work.contender(
        lambda i: octile.grouped_gemm(
            a, work.weights[i], out=out, counts=counts, expected_rows=m, **work.options
        )
    )
    return work


def contiguous(shape: Shape, device: torch.device, sizes: list[int] | None = None) -> Workload:
    _, groups, m, n, k = shape
    sizes = sizes or group_sizes(groups, m)
    spans = padded_spans(sizes)
    ids = torch.full((ceil_div(spans[-1].stop, BLOCK) * BLOCK,), -1, dtype=torch.int32)
    for group, span in enumerate(spans):
        ids[span] = group
    ids = ids.to(device)
    a = _random(device, len(ids), k)
    a.data.view(torch.uint8)[ids < 0] = 0  # which spares a peer that multiplies padding some power
    out = a.data.new_empty((len(ids), n), dtype=torch.bfloat16)
    work = _experts(shape, a, out, sizes, spans)
    work.routing = ids
    work.octile["octile"] = work.contender(
        lambda i: octile.grouped_gemm(a, work.weights[i], out=out, indices=ids, **work.options)
    )

    packed = Quantized(a.data.view(torch.uint8)[ids >= 0].view(a.data.dtype), a.scales[ids >= 0])
    packed_out = out[: sum(sizes)]
    ends = _int32(list(itertools.accumulate(sizes)), device)
    work.octile["octile_offsets"] = Contender(
        lambda i: octile.grouped_gemm(
            packed, work.weights[i], out=packed_out, offsets=ends, **work.options
        ),
        lambda: list(packed_out.split(sizes)),
    )
    return work


def gated(shape: Shape, device: torch.device, sizes: list[int] | None = None) -> Workload:
    """The first product of `moe`: by offsets, with 2 N rows of weights and a quantized output."""
    _, groups, m, n, k = shape
    sizes = sizes or group_sizes(groups, m)
    ends = list(itertools.accumulate(sizes))
    a, out = _random(device, ends[-1], k), _random(device, ends[-1], n)
    spans = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    work = _experts(shape._replace(n=2 * n), a, out.data, sizes, spans)
    work.shape, offsets = shape, _int32(ends, device)
    work.finish = lambda sums: torch.nn.functional.silu(sums[:, :n]) * sums[:, n:]
    work.octile["octile"] = Contender(
        lambda i: octile.grouped_gemm(
            a, work.weights[i], out=out, offsets=offsets, gate=SWIGLU, **work.options
        ),
        lambda: list(octile.dequantize(out, out_dtype=torch.float32).split(sizes)),
    )
    return work


def _wgrad(shape: Shape, device: torch.device) -> Workload:
    op, groups, m, n, k = shape
    grouped = op == "k_grouped"
    sizes = group_sizes(groups, k) if grouped else [k]
    ends = _int32(list(itertools.accumulate(sizes)), device)

    def transposed(columns: int) -> Quantized:
        values = torch.randn((sum(sizes), columns), device=device, dtype=torch.bfloat16)
        return octile.quantize_transposed(values, offsets=ends if grouped else None)

    def operands() -> Iterator[tuple[Quantized, Quantized]]:
        for span in padded_spans(sizes):
            blocks = slice(span.start // BLOCK, ceil_div(span.stop, BLOCK))
            columns = slice(span.start, blocks.stop * BLOCK)
            left, right = (Quantized(x.data[:, columns], x.scales[:, blocks]) for x in (a, b[0]))
            yield left, right

    a, b = transposed(m), _copies(transposed(n))
    out = a.data.new_zeros((groups, m, n) if grouped else (m, n), dtype=torch.float32)
    work = Workload(shape, a, b, out, sizes, operands, lambda out: list(out.view(-1, m, n)))
    work.octile["octile"] = work.contender(
        (
            lambda i: octile.grouped_wgrad(
                a, b[i], out=out, accumulate=True, offsets=ends, num_sms=work.options.get("num_sms")
            )
        )
        if grouped
        else (lambda i: octile.gemm(a, b[i], out=out, accumulate=True, **work.options))
    )
    return work


def _list(shape: Shape, device: torch.device) -> Workload:
    """Unscaled, with e4m3 output. `a`'s scales hold the one factor that brings it into range."""
    _, count, m, n, k = shape
    factor = 2.0**-10 / k**0.5
    a = Quantized(_random(device, count, m, k).data, torch.full((count, 1, 1), factor).to(device))
    b = _copies(Quantized(_random(device, count, n, k).data, torch.ones_like(a.scales)))
    out = a.data.new_empty((count, m, n))
    work = Workload(
        shape, a, b, out, [m] * count,
        lambda: ((pick(a, item), pick(b[0], item)) for item in range(count)), list,
    )  # fmt: skip
    lefts, rights, outs = list(a.data), [list(copy.data) for copy in b], list(out)
    prepared = [octile.GemmList(lefts, right, out=outs, out_scale=factor) for right in rights]
    work.octile["octile"] = work.contender(
        lambda i: octile.gemm_list(lefts, rights[i], out=outs, out_scale=factor, **work.options)
    )
    work.octile["octile_prepared"] = work.contender(lambda i: prepared[i].run())
    return work


BUILDERS: dict[str, Callable[[Shape, torch.device], Workload]] = {
    "dense": _dense,
    "batched": _batched,
    "masked": masked,
    "contiguous": contiguous,
    "gated": gated,
    "wgrad": _wgrad,
    "k_grouped": _wgrad,
    "list": _list,
}


def build(shape: Shape, device: torch.device) -> Workload:
    torch.manual_seed(0)
    return BUILDERS[shape.op](shape, device)
