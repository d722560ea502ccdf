"""Trainable layers of each kind, and a step through one in FP64 that rounds where they do."""

import torch

import oracle
from octile import convert, nn
from support import assert_near, assert_same, int32

ENDS = [130, 130, 131, 150]  # one group is empty, and the last rows are in none
ROWS, INPUTS, OUTPUTS = 157, 132, 140


def rounded(x, rule, block_rows=1):
    return oracle.values(oracle.quantize(x, block_rows, power_of_two=rule))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        rule = bool(recipe.power_of_two)
        ctx.kept = x, rounded(weight, rule, 128), rule, recipe.bf16_weight_gradient
        return rounded(x, rule) @ ctx.kept[1].T

    @staticmethod
    def backward(ctx, grad):
        x, weight, rule, in_bf16 = ctx.kept
        if in_bf16:
            weight_grad = (grad.bfloat16().double().T @ x.bfloat16().double()).bfloat16().double()
        else:
            weight_grad = rounded(grad.T, rule) @ rounded(x.T, rule).T
        return rounded(grad, rule) @ weight, weight_grad, None


class WeightedProduct(torch.autograd.Function):
    """An expert's down product, whose backward pass rounds the gradient before it is weighted."""

    @staticmethod
    def forward(ctx, x, weight, mix, rule, is_master=True):
        ctx.kept = x, rounded(weight, rule, 128) if is_master else weight, mix[:, None], rule
        return rounded(x, rule) @ ctx.kept[1].T * mix[:, None]

    @staticmethod
    def backward(ctx, grad):
        x, weight, mix, rule = ctx.kept
        x_grad = rounded(grad, rule) @ weight
        weight_grad = rounded(grad.T, rule) @ rounded((x * mix).T, rule).T
        return x_grad * mix, weight_grad, (x_grad * x).sum(1), None, None


class Step:
    """A layer, its arguments, and a gradient for its output."""

    def __init__(self, kind, recipe=None, dtype=torch.float32):
        self.kind, self.recipe, self.routing = kind, recipe or nn.Recipe(), ()
        options = {"dtype": dtype, "recipe": recipe}
        if kind == "dense":
            self.layer = nn.Linear(INPUTS, OUTPUTS, bias=False, **options)
        elif kind == "transposed":
            from transformers.pytorch_utils import Conv1D

            self.layer = convert(Conv1D(OUTPUTS, INPUTS).to(dtype), trainable=True, recipe=recipe)
            self.layer.bias.requires_grad_(False)
        elif kind == "grouped":
            self.layer = nn.GroupedLinear(len(ENDS), INPUTS, OUTPUTS, **options)
            self.routing = (int32(ENDS),)
        elif kind == "mlp":
            self.layer = nn.GatedMLP(INPUTS, 128, **options)
        else:  # the last expert is never chosen
            self.layer = nn.Experts(3, INPUTS, {"experts": 128, "ragged": 40}[kind], **options)
            self.routing = torch.randint(-1, 2, (ROWS, 2)), torch.rand(ROWS, 2)
        self.weights = [weight for weight in self.layer.parameters() if weight.requires_grad]
        self.x = torch.randn(ROWS, INPUTS, dtype=dtype, requires_grad=True)
        self.grad = torch.randn(ROWS, INPUTS if len(self.weights) == 2 else OUTPUTS, dtype=dtype)

    def forward(self, call=None):
        return (self.layer if call is None else call)(self.x, *self.routing)

    def results(self, call=None):
        """The output, and the gradients of the input and the weights."""
        self.x.grad = None
        self.layer.zero_grad()
        y = self.forward(call)
        y.backward(self.grad)
        return [y.detach(), self.x.grad, *(weight.grad for weight in self.weights)]

    def exact(self):
        leaves = [leaf.detach().double().requires_grad_() for leaf in (self.x, *self.weights)]
        y = self._exact_output(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, self.grad.double())]

    def _exact_output(self, x, weight, down=None):
        def product(rows, matrix):
            return Product.apply(rows, matrix, self.recipe)

        if self.kind == "mlp":
            gate, up = product(x, weight).chunk(2, 1)
            return product(torch.nn.functional.silu(gate) * up, down)
        if not self.routing:
            return product(x, weight.T if self.kind == "transposed" else weight)
        if down is None:
            y = torch.cat(list(map(product, x.tensor_split(ENDS), weight)))
            return torch.nn.functional.pad(y, (0, 0, 0, ROWS - ENDS[-1]))
        (ids, mix), y = self.routing, torch.zeros_like(x)
        for expert in range(len(down)):
            tokens, choices = (ids == expert).nonzero().T
            gate, up = (product(x[tokens], half) for half in weight[expert].chunk(2))
            hidden, shares = torch.nn.functional.silu(gate) * up, mix[tokens, choices]
            if self.kind == "ragged" or self.recipe.bf16_weight_gradient:
                outputs = product(hidden, down[expert]) * shares[:, None]
            else:
                rule = bool(self.recipe.power_of_two)
                outputs = WeightedProduct.apply(hidden, down[expert], shares, rule)
            y = y.index_add(0, tokens, outputs)
        return y

    def check(self, results):
        """Another rule for scales, or another type of product, would be off by 0.03 or more."""
        # In experts, a sum's last bits can tip an activation to the next e4m3 number.
        on_gpu = 0.015 if len(self.weights) == 2 else 0.004
        for actual, expected in zip(results, self.exact(), strict=True):
            assert_near(actual, expected, on_gpu if self.x.is_cuda else 0.002)


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


def captured(run):
    """A CUDA graph of `run`, and what `run` returned while it was captured."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        results = run()
    return graph, results
