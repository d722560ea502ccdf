"""Which modules `convert` takes for fusible, and which only look so."""

import pytest
import torch

from fusion_support import FUSED, Mlp, Projections, converted, counting_runner, tokens, unfused
from support import assert_same


@pytest.fixture
def run(device, monkeypatch):
    return counting_runner(monkeypatch)


class Writes(Projections):
    def forward(self, x, other):
        q = self.q(x)
        x.data.mul_(2)
        return q + self.k(x)


class WritesAnAlias(Projections):
    def forward(self, x, other):
        q = self.q(x)
        other.mul_(2)
        return q + self.k(x)


class AddsToAnAlias(Projections):
    def forward(self, x, other):
        q = self.q(x)
        other += 1
        return q + self.k(x)


class AssignsToAnAlias(Projections):
    def forward(self, x, other):
        q = self.q(x)
        other[0] = 1
        return q + self.k(x)


class LetsAChildWrite(Projections):
    def forward(self, x, other):
        return self.q(x) + self.norm(other) + self.k(x)


class UsesTheValues(Projections):
    def forward(self, x, other):
        return self.q(x) + self.k(x) + x


class MayRebind(Projections):
    def forward(self, x, other):
        if other is not None:
            x = other
        return self.q(x) + self.k(x)


class Decorated(Projections):
    @torch.no_grad()
    def forward(self, x, other):
        return self.q(x) + self.k(x)


@pytest.mark.parametrize(
    "kind",
    [
        Writes, WritesAnAlias, AddsToAnAlias, AssignsToAnAlias, LetsAChildWrite, UsesTheValues,
        MayRebind, Decorated,
    ],
)  # fmt: skip
def test_an_input_that_could_change_or_has_other_uses_is_not_shared(run, kind):
    module = converted(kind())
    assert type(module) is kind
    assert run(module, *[tokens()] * 2)[1] == {"quantize": 2, "gemm": 2}


class Residual(Mlp):
    def forward(self, x):
        return x + self.a(self.act(self.c(x)) * self.b(x))


class ScalesItsResult(Mlp):
    def forward(self, x):
        return self.a(self.act(self.c(x)) * self.b(x)) * 2


class Branches(Mlp):
    def forward(self, x):
        hidden = self.act(self.c(x)) * self.b(x)
        return self.a(-hidden if hidden.dtype == torch.bfloat16 else hidden)


class Widens(Mlp):
    def forward(self, x):
        return self.a((self.act(self.c(x)) * self.b(x)).float())


class Flattens(Mlp):
    def forward(self, x):
        return self.a((self.act(self.c(x)) * self.b(x)).flatten(0, -2))


class Remembers(Mlp):
    def forward(self, x):
        self.hidden = self.act(self.c(x)) * self.b(x)
        return self.a(self.hidden)


SCALE = 1.0


class ReadsAGlobal(Mlp):
    def forward(self, x):
        return self.a(self.act(self.c(x)) * self.b(x) * SCALE)


class ShrinksItsGradient(Mlp):
    def forward(self, x):
        hidden = self.act(self.c(x)) * self.b(x)
        return self.a(hidden * 0.25 + hidden.detach() * 0.75)


class HasAConstantSigmoid(Mlp):
    def forward(self, x):
        gate = self.c(x)
        return self.a(gate * torch.sigmoid(gate).data * self.b(x))


class HasAScope(Mlp):
    def forward(self, x):
        with torch.no_grad():
            gate = self.c(x)
        return self.a(self.act(gate) * self.b(x))


class HooksItsGradient(Mlp):
    def forward(self, x):
        hidden = self.act(self.c(x)) * self.b(x)
        if torch.is_grad_enabled():
            hidden.register_hook(torch.sign)
        return self.a(hidden)


class MutesItsLastUnits(Mlp):
    def forward(self, x):
        hidden = self.act(self.c(x)) * self.b(x)
        return self.a(torch.cat([hidden[..., :200], 0 * hidden[..., 200:]], -1))


def with_a_closure(scale=1.0):
    return Mlp(lambda x: torch.nn.functional.silu(x) * scale)


class DropsNans(Mlp):
    def forward(self, x):
        return self.a(torch.nan_to_num(self.act(self.c(x)) * self.b(x)))


@pytest.mark.parametrize(
    "make",
    [
        Residual, ScalesItsResult, Branches, Widens, Flattens, Remembers, ReadsAGlobal,
        ShrinksItsGradient, HasAConstantSigmoid, HasAScope, HooksItsGradient, DropsNans,
        MutesItsLastUnits, with_a_closure,
        pytest.param(lambda: Mlp(torch.nn.GELU()), id="exact_gelu"),
        pytest.param(lambda: Mlp(torch.nn.PReLU()), id="learned"),
    ],
)  # fmt: skip
def test_what_only_resembles_a_gated_mlp_keeps_its_activation(run, make):
    mlp, x = converted(make().bfloat16()), tokens(dtype=torch.bfloat16)
    (y, counts), expected = run(mlp, x), unfused(mlp, x)
    assert "gate_quantize" not in counts
    assert y.dtype == expected.dtype
    assert_same(y, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_mlp_is_recognised_in_any_mode(run, mode):
    with mode():
        mlp = converted(Mlp(torch.nn.SiLU(inplace=True)))
    assert run(mlp, tokens())[1] == FUSED
