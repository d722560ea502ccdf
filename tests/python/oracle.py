"""The right answers, in FP64 and plain torch. Nothing here calls Octile."""

import torch

E4M3 = torch.float8_e4m3fn


def blocks(size):
    return -(-size // 128)


def values(operand):
    """The numbers that a (data, scales) pair stands for."""
    data, scales = operand
    if scales is None:
        return data.double()
    scales = scales.double()
    if scales.numel() == 1:
        return data.double() * scales.reshape(())
    for axis in range(-min(2, data.ndim), 0):
        if scales.shape[axis] not in (1, data.shape[axis]):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, data.shape[axis])
    return data.double() * scales


def product(a, b):
    return values(a) @ values(b).mT


def grouped_product(a, b, ids):
    """Row i meets expert ids[i]. Rows with no such expert are NaN."""
    rows, experts = values(a), values(b)
    result = rows.new_full((len(rows), experts.shape[1]), torch.nan)
    for expert in ids.unique().tolist():
        if 0 <= expert < len(experts):
            result[ids == expert] = rows[ids == expert] @ experts[expert].T
    return result


def rounded(exact, dtype):
    """One rounding, provided that `exact` fits in FP32. e4m3 saturates."""
    return (exact.clamp(-448, 448) if dtype == E4M3 else exact).float().to(dtype)


def quantize(x, block_rows=1, floor=0.0, power_of_two=False):
    *leading, rows, k = x.shape
    padded = torch.nn.functional.pad(x.float(), (0, -k % 128, 0, -rows % block_rows))
    tiles = padded.reshape(*leading, padded.shape[-2] // block_rows, block_rows, blocks(k), 128)
    amax = tiles.abs().amax((-3, -1), keepdim=True).clamp_min(floor)
    # Dividing in FP64 and rounding gives the correctly rounded FP32 quotient.
    scales = (amax.double() / 448).float().clamp_min(2.0**-126)
    if power_of_two:
        fraction, exponent = torch.frexp(scales)
        exponent = exponent - (fraction == 0.5).int()
        scales = ((exponent + 127) << 23).view(torch.float32).where(scales.isfinite(), scales)
    data = rounded(tiles * (1 / scales.double()).float(), E4M3)
    return data.reshape(padded.shape)[..., :rows, :k], scales[..., 0, :, 0]


def gated(sums, gate):
    """`gate` has the fields of an octile.Gate."""
    limit = torch.inf if gate.limit is None else gate.limit
    if gate.activation == "relu2":
        return sums.clamp(0, limit) ** 2
    g, u = sums.tensor_split(2, -1)
    g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    if gate.activation == "gelu_tanh":
        # 1 + tanh z, in a form that keeps its digits where z is very negative.
        z = (2 / torch.pi) ** 0.5 * (g + 0.044715 * g**3)
        return 0.5 * g * (2 / (1 + (-2 * z).exp())) * (u + gate.beta)
    return g * torch.sigmoid(gate.alpha * g) * (u + gate.beta)


@torch.enable_grad()
def gate_gradients(grad, x, gate, row_weights=None):
    """`x`'s gradient, the weighted activation, and each block's part of its weight's gradient."""
    x, weights = x.double().requires_grad_(), 1 if row_weights is None else row_weights[:, None]
    activation = gated(x, gate)
    [x_grad] = torch.autograd.grad(activation * weights, x, grad.double())
    activation = activation.detach()
    terms = (activation * grad).view(len(grad), grad.shape[1] // 128, 128)
    return x_grad, activation * weights, terms.sum(2)


def rms_norm(x, weight, eps):
    """Rounds where FP32 would, provided that the sum of squares is exact in it."""
    share, eps = (1 / torch.tensor(float(x.shape[-1]))).item(), torch.tensor(eps).item()
    mean = (x.double().square().sum(-1, keepdim=True) * share + eps).float()
    root = mean.double().sqrt().float()
    return x.float() * weight.float() * (1 / root.double()).float()


def route(ids, experts):
    """The end row of each expert, and the row of each choice or -1."""
    flat = ids.flatten().long()
    kept = (flat >= 0) & (flat < experts)
    order = torch.where(kept, flat, experts).argsort(stable=True)
    rows = torch.where(kept, order.argsort(), -1)
    return flat[kept].bincount(minlength=experts).cumsum(0), rows.view(ids.shape)


def combine(y, rows, weights):
    kept = (rows >= 0) & (rows < len(y))
    padded = torch.cat([y.double(), y.new_zeros(1, y.shape[1]).double()])
    chosen = padded[torch.where(kept, rows, len(y)).long()]
    return (chosen * torch.where(kept, weights.double(), 0)[..., None]).sum(1)


def _best_first(values):
    return values.sort(descending=True, stable=True).indices


def choose(
    logits, top_k, scoring="softmax", bias=None, groups=1, top_groups=1, group_score="top2_sum",
    renormalize=False, scale=1.0,
):  # fmt: skip
    """A router's ids and weights. Scores, and the sums that rank them, are rounded to FP32."""
    exact = logits.double()
    scores = (exact.softmax(1) if scoring == "softmax" else exact.sigmoid()).float()
    sums_two = top_groups < groups and group_score == "top2_sum"
    merits = scores if sums_two else logits.float()
    if bias is not None:
        merits = scores + bias.float()
    order = _best_first(merits)
    if top_groups < groups and merits.numel():
        members = merits.unflatten(1, (groups, -1))
        best = _best_first(members.topk(1 + sums_two).values.sum(2))[:, :top_groups]
        is_allowed = ((order // members.shape[2])[..., None] == best[:, None]).any(2)
        order = order[is_allowed].view(len(order), -1)
    ids = order[:, :top_k]
    weights = scores.gather(1, ids).double()
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids, weights.float() * torch.tensor(scale)
