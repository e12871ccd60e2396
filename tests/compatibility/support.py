"""Small parts that the compatibility tests share."""

from functools import partial

import lightning as L
import torch
from torch import nn

from tests.models import WIDTH, Regressor, Residual, loader

SHORT = partial(loader, batches=4)


class Around(nn.Module):
    """A block whose forward is `call(layer, x)`."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def between(*layers):
    """Put layers between two others, so that gradients flow through them."""
    return nn.Sequential(Residual(), *layers, nn.Linear(WIDTH, WIDTH))


def regressor(net=None, base=Regressor, **options):
    """Return a factory of short-running modules, since `check` builds one for each Trainer."""
    return partial(base, **({"net": net} if net else {}), **{"data": SHORT, **options})


def on(**hooks):
    """Return a callback with these functions of the trainer and the module as its hooks."""
    methods = {
        name: lambda self, trainer, module, *args, hook=hook, **kwargs: hook(trainer, module)
        for name, hook in hooks.items()
    }
    return type("Hooks", (L.Callback,), methods)()


def snapshot(tensor):
    return torch.as_tensor(tensor).detach().to("cpu", copy=True)


def cases(table):
    """Give `pytest.mark.parametrize` its values and ids."""
    return {"argvalues": list(table.values()), "ids": list(table)}
