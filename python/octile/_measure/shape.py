"""The sizes of a product, a decoder block or a training step, and how users write them."""

import re
from collections.abc import Collection
from typing import NamedTuple

PRODUCTS = ("dense", "batched", "masked", "contiguous", "gated", "wgrad", "k_grouped", "list")
LAYERS = ("moe", "moe_skewed", "moe_parallel")
UNGROUPED = ("dense", "wgrad")
BLOCK_FORM = "TOKENSxHIDDENxQKVxATTENTIONxINTERMEDIATE"
TRAIN_FORMS = {
    "train_mlp": "TOKENSxHIDDENxINTERMEDIATE",
    "train_moe": "TOKENSxEXPERTSxHIDDENxINTERMEDIATExTOP_K",
}


class Shape(NamedTuple):
    """For grouped operations, `m` (`k` for k_grouped) is the mean per group.

    For a whole layer, the sizes are experts, tokens, intermediate width and hidden width. In moe,
    tokens choose evenly. In moe_skewed, a tenth of the experts get half the choices. In
    moe_parallel, other devices have seven times as many experts, and get their share.
    """

    op: str
    groups: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        if self.op == "dense":
            return sizes
        return f"{self.op}:{sizes}" if self.op == "wgrad" else f"{self.op}:{self.groups}x{sizes}"


class BlockShape(NamedTuple):
    """A decoder block's tokens, and the widths of its rows at each step."""

    tokens: int
    hidden: int
    qkv: int
    attention: int
    intermediate: int

    @property
    def op(self) -> str:
        return "block"

    def __str__(self) -> str:
        return f"{self.op}:{'x'.join(map(str, self))}"

    def products(self) -> list[Shape]:
        """Those for qkv, the output, gate and up, and down."""
        tokens, hidden, qkv, attention, width = self
        layers = (qkv, hidden), (hidden, attention), (2 * width, hidden), (hidden, width)
        return [Shape("dense", 1, tokens, n, k) for n, k in layers]

    def weight_count(self) -> int:
        return sum(product.n * product.k for product in self.products())


class TrainShape(NamedTuple):
    """A training step of a gated MLP, which counts as one expert, or of an expert layer."""

    op: str
    tokens: int
    experts: int
    hidden: int
    intermediate: int
    top_k: int

    @classmethod
    def of_mlp(cls, tokens: int, hidden: int, intermediate: int) -> "TrainShape":
        return cls("train_mlp", tokens, 1, hidden, intermediate, 1)

    def __str__(self) -> str:
        of_mlp = self.tokens, self.hidden, self.intermediate
        return f"{self.op}:{'x'.join(map(str, of_mlp if self.op == 'train_mlp' else self[1:]))}"


AnyShape = Shape | BlockShape | TrainShape


def _sizes(text: str, form: str) -> list[int]:
    parts = [part.strip() for part in re.split("[x,]", text.lower().rpartition(":")[2])]
    if len(parts) != form.count("x") + 1 or not all(p.isdecimal() and int(p) for p in parts):
        raise ValueError(f"{text!r} is not {form} in positive whole numbers")
    return [int(part) for part in parts]


def parse_block_shape(text: str) -> BlockShape:
    shape = BlockShape(*_sizes(text, BLOCK_FORM))
    if shape.attention > shape.qkv:
        raise ValueError(f"{text!r} has an ATTENTION above its QKV, of which it is a part")
    return shape


def parse_train_shape(text: str) -> TrainShape:
    op = text.lower().rpartition(":")[0]
    sizes = _sizes(text, TRAIN_FORMS[op])
    shape = TrainShape.of_mlp(*sizes) if op == "train_mlp" else TrainShape(op, *sizes)
    if shape.top_k > shape.experts:
        raise ValueError(f"{text!r} has a TOP_K above its EXPERTS, from which each token chooses")
    return shape


def parse_shape(text: str, ops: Collection[str] = PRODUCTS) -> Shape:
    """Reads what `str(shape)` writes."""
    op = text.lower().rpartition(":")[0] or "dense"
    if op not in ops:
        raise ValueError(f"{op!r} is not one of {', '.join(ops)}")
    sizes = _sizes(text, "MxNxK" if op in UNGROUPED else "GxMxNxK")
    return Shape(op, *([1] * (4 - len(sizes))), *sizes)
