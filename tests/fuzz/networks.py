"""The blocks that the fuzzer draws from, and the network that it builds of them.

Every function here is smooth: a kink such as ReLU's would turn rounding into another gradient.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.fuzz.routes import through_address


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = (each.to(grad.dtype) for each in ctx.saved_tensors)
        return grad @ weight, grad.t() @ x


class Scaled(nn.Parameter):
    """Carries a factor that the forward needs, as a quantised weight does."""


class Block(nn.Module):
    """`visit` runs user code in mid-forward, and `clock` tells the number of the batch."""

    def __init__(self, kind, width, visit, clock):
        super().__init__()
        self.kind, self.visit, self.clock = kind, visit, clock
        hidden = 2 * width + 1
        self.norm = nn.BatchNorm1d(width) if kind == "batch_norm" else nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        match kind:
            case "attention":
                self.attention = nn.MultiheadAttention(width, 1)
            case "recurrent":
                self.cell = nn.GRU(width, width)
            case "experts":
                self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
            case "lora":
                self.requires_grad_(False)
                self.adapter = nn.Sequential(nn.Linear(width, 4, bias=False), nn.Linear(4, hidden, bias=False))
            case "unused":
                self.spare, self.nothing = nn.Linear(width, width), nn.Parameter(torch.empty(0))
            case "centre":
                self.centre = nn.Parameter(torch.zeros(hidden), requires_grad=False)
            case "running_mean":
                self.register_buffer("mean", torch.zeros(hidden))
            case "subclass":
                self.up.weight = Scaled(self.up.weight.data)
                self.up.weight.factor = 0.5
            case "transposed":
                self.up.weight.data = self.up.weight.data.t().contiguous().t()
            case "weight_norm":
                nn.utils.parametrizations.weight_norm(self.down)

    def forward(self, x):
        hidden = self.expand(self.norm(x))
        self.visit()
        return x + self.down(F.gelu(hidden)) / 2

    def expand(self, x):
        match self.kind:
            case "in_place":
                return self.up(x).mul_(0.5).add_(0.25).tanh_()
            case "dropout":
                return F.dropout(self.up(x), 0.25, self.training)
            case "attention":
                return self.up(x + self.attention(x, x, x)[0])
            case "recurrent":
                return self.up(x + self.cell(x.view(2, -1, x.shape[1]))[0].view_as(x))
            case "experts":  # The second is first chosen late, and the third never.
                return self.up(self.experts[self.clock() >= 3 and self.clock() % 2](x))
            case "lora":
                return self.up(x) + self.adapter(x)
            case "function":
                return Product.apply(x, self.up.weight) + self.up.bias
            case "centre":  # Backward doesn't need it, so it may change before then.
                return (self.up(x) - self.centre).tanh()
            case "running_mean":
                hidden = self.up(x) - self.mean
                self.mean.data.add_(hidden.detach().mean(0), alpha=0.25)
                return hidden
            case "subclass":
                return self.up(x) * self.up.weight.factor * isinstance(self.up.weight, Scaled)
            case "kernel":
                hidden = self.up(x)
                gate = torch.zeros_like(hidden)
                through_address(gate).copy_(hidden.detach().sigmoid())
                return hidden * gate
            case "inner_checkpoint":
                return checkpoint(self.up, x, use_reentrant=False).tanh()
        return self.up(x)


# Second derivatives and `torch.func` work through these.
PURE_KINDS = ["plain", "unused", "centre", "lora", "experts", "transposed", "subclass"]
KINDS = [
    *PURE_KINDS,
    *("in_place", "dropout", "batch_norm", "attention", "recurrent", "function", "running_mean", "weight_norm"),
    *("kernel", "inner_checkpoint"),
]
ROLES = ["frozen", "thaws", "freezes", "twice", "tied", "sometimes"]
HEADS = ["tied_head", "functional_head", "fused_head"]

_reentrant, _checkpoint = (partial(checkpoint, use_reentrant=mode) for mode in (True, False))
CALLS = {
    "direct": lambda block, x: block(x),
    "checkpoint": _checkpoint,
    "reentrant": _reentrant,
    "nested": lambda block, x: _checkpoint(lambda x: _checkpoint(block, x.tanh()), x),
    "nested_reentrant": lambda block, x: _reentrant(lambda x: _checkpoint(block, x.tanh()), x),
    "forward_method": lambda block, x: block.forward(x),
    "functional_call": lambda block, x: torch.func.functional_call(block, dict(block.named_parameters()), x),
}


class Network(nn.Module):
    """Calls `at(moment, place, tensor)` wherever user code may run."""

    def __init__(self, scenario, at, clock):
        super().__init__()
        self.layers, self.head_kind, self.at, self.clock = scenario.layers, scenario.head, at, clock
        width = scenario.width
        self.stem = nn.Linear(width, width)
        self.blocks = nn.ModuleList(
            Block(layer.kind, width, partial(at, "in_block", place), clock) for place, layer in enumerate(self.layers)
        )
        self.head = nn.Linear(width, width)
        self.table = nn.Embedding(width, width, padding_idx=1) if scenario.embeds else None
        if scenario.embeds == "tied_table":
            self.table.weight = self.head.weight
        # An error is judged against its tensor's size, so no tensor starts at zero.
        for param in self.parameters():
            if param.dim() == 1:
                param.data.add_(torch.randn(param.shape), alpha=0.2)
        if self.head_kind == "tied_head":
            self.head.weight = self.stem.weight
        for place, (layer, block) in enumerate(zip(self.layers, self.blocks, strict=True)):
            if layer.role == "tied" and place and layer.kind != "subclass":
                block.up.weight = self.blocks[place - 1].up.weight
            elif layer.role == "tied":
                block.down.bias = self.stem.bias
            elif layer.role in ("frozen", "thaws"):
                block.requires_grad_(False)

    def having(self, role):
        return [block for layer, block in zip(self.layers, self.blocks, strict=True) if layer.role == role]

    def forward(self, x):
        x = self.stem(x)
        if self.table is not None:
            x = x + self.table((torch.arange(len(x), device=x.device) ** 2 + self.clock()) % x.shape[1]) / 4
        for place, (layer, block) in enumerate(zip(self.layers, self.blocks, strict=True)):
            for _ in range({"twice": 2, "sometimes": self.clock() % 3 != 1}.get(layer.role, 1)):
                x = CALLS[layer.call](block, x)
            self.at("between_blocks", place)
            if x.requires_grad:
                self.at("activation_hook", place, x)
        match self.head_kind:
            case "functional_head":
                return F.linear(x, self.head.weight, self.head.bias)
            case "fused_head":
                return Product.apply(x, self.head.weight)
        return self.head(x)
