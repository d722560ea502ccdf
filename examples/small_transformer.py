"""A byte-level transformer whose middle block is a mixture of experts."""

import torch
from torch import Tensor
from torch.nn import functional

import octile.nn

VOCABULARY = 256
HEAD_SIZE = 64
EXPERTS = 8
EXPERTS_PER_TOKEN = 2


class PlainGroupedLinear(torch.nn.Module):
    """`octile.nn.GroupedLinear` in plain torch: every expert runs, and each row keeps its own."""

    def __init__(self, num_groups: int, in_features: int, out_features: int) -> None:
        super().__init__()
        bound = in_features**-0.5
        weight = torch.empty(num_groups, out_features, in_features).uniform_(-bound, bound)
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        groups, out_features, _ = self.weight.shape
        rows = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
        own = torch.bucketize(rows, offsets, right=True)[:, None, None].expand(-1, 1, out_features)
        every = functional.linear(x, self.weight.flatten(0, 1)).view(len(x), groups, out_features)
        return every.gather(1, own).squeeze(1)


class Experts(torch.nn.Module):
    def __init__(self, width: int, fp8: bool) -> None:
        super().__init__()
        grouped_linear = octile.nn.GroupedLinear if fp8 else PlainGroupedLinear
        # Routing is cheap and sensitive to rounding, so it stays out of FP8.
        self.router = torch.nn.Linear(width, EXPERTS, bias=False)
        self.up = grouped_linear(EXPERTS, width, 2 * width)
        self.down = grouped_linear(EXPERTS, 2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        gates, choices = self.router(tokens).float().softmax(-1).topk(EXPERTS_PER_TOKEN)

        # Sort the rows by expert. The group ends never leave the device.
        sorted_choices, order = choices.flatten().sort(stable=True)
        experts = torch.arange(EXPERTS, device=x.device)
        offsets = torch.searchsorted(sorted_choices, experts, right=True, out_int32=True)
        token_of_row = order // EXPERTS_PER_TOKEN

        rows = self.up(tokens.index_select(0, token_of_row), offsets)
        rows = self.down(functional.gelu(rows), offsets)
        rows = rows * gates.flatten().index_select(0, order)[:, None]
        return rows.new_zeros(tokens.shape).index_add(0, token_of_row, rows).view_as(x)


class Block(torch.nn.Module):
    def __init__(self, width: int, has_experts: bool, fp8: bool) -> None:
        super().__init__()
        linear = octile.nn.Linear if fp8 else torch.nn.Linear
        self.attention_norm = torch.nn.LayerNorm(width)
        self.query_key_value = linear(width, 3 * width, bias=False)
        self.projection = linear(width, width, bias=False)
        self.mlp_norm = torch.nn.LayerNorm(width)
        self.mlp = (
            Experts(width, fp8)
            if has_experts
            else torch.nn.Sequential(
                linear(width, 4 * width), torch.nn.GELU(), linear(4 * width, width)
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        mixed: Tensor = self.mlp(self.mlp_norm(x))
        return x + mixed


class Transformer(torch.nn.Module):
    # Each position starts from its last few bytes. A short run then need not discover attention to
    # its neighbours, which happens abruptly and at a step that any rounding can shift.
    RECENT_BYTES = 4

    def __init__(self, width: int, depth: int, context: int, fp8: bool) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, width // self.RECENT_BYTES)
        self.positions = torch.nn.Parameter(0.1 * torch.randn(context, width))
        self.blocks = torch.nn.Sequential(
            *(Block(width, index == depth // 2, fp8) for index in range(depth))
        )
        self.norm = torch.nn.LayerNorm(width)
        self.head = torch.nn.Linear(width, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each byte of `text` `[batch, context + 1]`."""
        padded = functional.pad(text[:, :-1], (self.RECENT_BYTES - 1, 0))
        x = self.embedding(padded.unfold(1, self.RECENT_BYTES, 1)).flatten(2) + self.positions
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())
