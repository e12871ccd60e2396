"""Run one loop under stock Fabric and under offloading, and compare all that comes out."""

from contextlib import contextmanager

import lightning as L
import torch
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import SingleDeviceStrategy
from torch import nn

from lightning_offload import FabricOffloadStrategy
from tests import parity, sim
from tests.models import ADAMW, loader, stack


@contextmanager
def fabric_for(placement, offloaded=True, precision="32-true", **flags):
    kind = parity.DEVICE if placement.accelerated else "cpu"
    if precision.endswith("-mixed"):
        scaler = torch.amp.GradScaler(kind, init_scale=256) if precision == "16-mixed" else None
        flags["plugins"] = MixedPrecision(precision, kind, scaler)
    else:
        flags["precision"] = precision
    if offloaded:
        strategy = FabricOffloadStrategy(**placement.options)
    else:
        strategy = SingleDeviceStrategy(torch.device(kind, 0) if placement.accelerated else "cpu")
    accelerator = sim.SimAccelerator() if kind == "sim" else kind
    fabric = L.Fabric(
        accelerator=accelerator, devices=placement.devices if offloaded else 1, strategy=strategy, **flags
    )
    try:
        yield fabric
    finally:
        strategy.teardown()


def snapshot(value):
    def copied(tensor):
        return tensor.detach().to("cpu", copy=True)

    return torch.utils._pytree.tree_map_only(torch.Tensor, copied, value)


def check(loop, placement, tolerance=1e-5, **flags):
    """Require that `loop(fabric)` returns the same both ways. Return the engine."""
    outcomes = []
    for offloaded in (False, True):
        torch.manual_seed(0)
        with fabric_for(placement, offloaded, **flags) as fabric:
            outcomes.append(snapshot(loop(fabric)))
    parity.assert_close(outcomes[1], outcomes[0], tolerance)
    engine = fabric.strategy.engine
    assert (engine.meter.to_device if placement.accelerated else engine.meter.disk_read) > 0
    return engine


def set_up(fabric, net=stack, optimizer=ADAMW):
    model = net()
    return fabric.setup(model, optimizer(model.parameters()))


def batches(fabric, count=6):
    return fabric.setup_dataloaders(loader(count))


def train(fabric, model, optimizer, count=6, accumulate=1, **clipping):
    seen = []
    for index, (x, y) in enumerate(batches(fabric, count), 1):
        with fabric.no_backward_sync(model, enabled=index % accumulate != 0):
            loss = nn.functional.mse_loss(model(x), y)
            fabric.backward(loss)
        seen.append(loss.detach())
        if index % accumulate == 0:
            if clipping:
                seen.append(fabric.clip_gradients(model, optimizer, **clipping))
            optimizer.step()
            optimizer.zero_grad()
    return outcome(model, optimizer) | {"seen": seen}


def outcome(model, optimizer):
    return {"weights": model.state_dict(), "state": optimizer.state_dict()["state"]}


def adversarial(fabric, count=6):
    """The generator's graph is alive while the critic runs, steps and runs again."""
    (maker, make_step), (critic, critic_step) = set_up(fabric), set_up(fabric)
    for x, y in batches(fabric, count):
        made = maker(x)
        critic_step.zero_grad()
        fabric.backward(critic(y).square().mean() + (critic(made.detach()) - 1).square().mean())
        critic_step.step()
        make_step.zero_grad()
        fabric.backward(critic(made).square().mean())
        make_step.step()
    return [outcome(maker, make_step), outcome(critic, critic_step)]
