"""A seeded run of a small language model on batches of varying lengths, under a budget near what it needs."""

import random
from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS = 32, 4


@dataclass(frozen=True)
class Scenario:
    """The layers are narrow, so that a run fills memory without much arithmetic."""

    depth: int
    hidden: int
    classes: int
    table: int  # The rows of each block's own embedding, which is most of the state.
    attention: str
    loss: str
    optimizer: str
    accumulate: int
    averages: bool
    shapes: tuple[tuple[int, int], ...]
    share: float  # Of `wanted`, for the budget.

    @property
    def wanted(self):
        """Roughly the bytes that the run would take without offloading."""
        rows, length = max(self.shapes, key=lambda shape: shape[0] * shape[1])
        weights = WIDTH * (self.depth * (self.table + 2 * self.hidden) + 2 * self.classes)
        per_token = self.depth * (8 * self.hidden + 4 * HEADS * length * (self.attention == "eager"))
        return 16 * weights + rows * length * (per_token + 12 * self.classes)


def draw(seed, shrink=1):
    """`shrink` divides the tokens and each width but `WIDTH`, and so all sizes by its square."""
    draws = random.Random(seed)
    lengths = [draws.choice([16, 32, 64, 96, 128, 192, 256, 384, 512]) for _ in range(6)]
    order = draws.choice(["any", "any", "rising", "falling", "spike"])
    if order == "spike":
        lengths = [16, 16, 16, 16, 512, 16]
    elif order != "any":
        lengths.sort(reverse=order == "falling")
    rows = draws.choice([1, 2, 4])
    return Scenario(
        depth=draws.randint(3, 4),
        hidden=draws.choice([1024, 2048, 4096]) // shrink,
        classes=draws.choice([1024, 8192, 16384]) // shrink,
        table=draws.choice([8192, 32768, 65536]) // shrink**2,
        attention=draws.choice(["fused", "eager"]),
        loss=draws.choice(["cross_entropy", "cross_entropy", "other"]),
        optimizer=draws.choice(["adamw", "adamw", "sgd", "unknown"]),
        accumulate=draws.choice([1, 1, 2]),
        averages=draws.random() < 0.25,
        shapes=tuple((draws.choice([rows, rows, 1]), length // shrink) for length in lengths),
        share=draws.choice([0.15, 0.25, 0.4, 0.6, 0.9]),
    )


class Block(nn.Module):
    def __init__(self, scenario):
        super().__init__()
        self.is_eager, self.table = scenario.attention == "eager", nn.Embedding(scenario.table, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, scenario.hidden), nn.Linear(scenario.hidden, WIDTH)

    def forward(self, x, ids):
        x = x + self.table(ids % self.table.num_embeddings)
        heads = x.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        if self.is_eager:
            heads = (heads @ heads.mT / WIDTH).softmax(-1) @ heads
        else:
            heads = F.scaled_dot_product_attention(heads, heads, heads)
        return F.layer_norm(x + self.down(self.up(heads.transpose(1, 2).flatten(2)).relu().square()), [WIDTH])


class Unknown(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure):
        closure()
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                if not self.state[param]:
                    self.state[param]["mean"] = torch.zeros_like(param)
                param.sub_(self.state[param]["mean"].lerp_(param.grad, 0.1).sign(), alpha=1e-3)


class Language(L.LightningModule):
    def __init__(self, scenario):
        super().__init__()
        self.scenario, self.blocks, self.batches_run = scenario, None, 0

    def configure_model(self):
        if self.blocks is None:
            scenario = self.scenario
            self.embedding, self.head = nn.Embedding(scenario.classes, WIDTH), nn.Linear(WIDTH, scenario.classes)
            self.blocks = nn.ModuleList(Block(scenario) for _ in range(scenario.depth))

    def training_step(self, batch):
        self.batches_run += 1
        ids = batch["ids"]
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, ids)
        if self.scenario.loss == "other":
            return self.head(x).square().mean()
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.roll(-1, 1).flatten())

    def configure_optimizers(self):
        makers = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "unknown": Unknown}
        return makers[self.scenario.optimizer](self.parameters())

    def train_dataloader(self):
        batches = [{"ids": torch.randint(self.scenario.classes, shape)} for shape in self.scenario.shapes]
        return torch.utils.data.DataLoader(batches, batch_size=None)
