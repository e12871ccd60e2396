"""Device maps and device budgets, measured by the device's own allocator."""

import gc
from functools import partial

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_offload import OffloadStrategy
from tests import parity, sim
from tests.models import Regressor, Residual, loader, stack
from tests.parity import Placement, check, engine_of

two_devices = pytest.mark.skipif(parity.DEVICE_COUNT < 2, reason="needs two devices")

WIDTH, DEPTH = 256, 12
# Weights, gradients and two moments.
STATE = 16 * sum(param.numel() for param in stack(DEPTH, WIDTH).parameters())
# On CUDA, cuBLAS and the allocator's segments take more than this model does.
SLACK = 128 << 20 if parity.ON_CUDA else 0


def make(size=16, batches=6):
    return Regressor(partial(stack, DEPTH, WIDTH), data=partial(loader, batches=batches, size=size, width=WIDTH))


def measured(trainer, module):
    gc.collect()  # The stock run's tensors.
    parity.reset_devices()
    trainer.fit(module)


def spread(**options):
    return Placement(True, options, devices=2)


@two_devices
@pytest.mark.parametrize("share", [1.0, 0.3], ids=["fits", "offloads"])
@pytest.mark.parametrize("mode", ["auto", "balanced", "balanced_low_0", "sequential"])
def test_each_mode_trains_within_the_budgets(mode, share):
    budget = int(share * STATE) + SLACK
    placement = spread(device_map=mode, max_memory={0: budget, 1: budget})
    trainer, _ = check(make, placement, run=measured, offloads=share < 1 and not SLACK, gradient_clip_val=0.1)
    assert all(0 < parity.device_peak(index) <= budget for index in (0, 1))
    resident = trainer.strategy.plan.resident
    if share == 1 and not SLACK:
        assert not resident["cpu"]
        lean = {"sequential": resident[0] > 1.5 * resident[1], "balanced_low_0": resident[1] > 1.5 * resident[0]}
        assert lean.get(mode, abs(resident[0] - resident[1]) < STATE / DEPTH)


class Branching(nn.Module):
    """Takes a keyword argument and returns nested outputs."""

    def __init__(self):
        super().__init__()
        self.inner = Residual()

    def forward(self, x, *, gate):
        return {"hidden": [self.inner(x) * gate["value"]], "extra": (x.mean(),)}


class Mixing(Regressor):
    def __init__(self):
        super().__init__(lambda: nn.ModuleList(Branching() for _ in range(4)))
        self.error = torchmetrics.MeanSquaredError()

    def forward(self, x):
        gate, hidden = {"value": x.sigmoid()}, x
        for block in self.net:
            outputs = block(hidden, gate=gate)
            hidden = hidden + outputs["hidden"][0] + outputs["extra"][0]
        return torch.cat([hidden[:, :3], x[:, 3:] * hidden[:, 3:]], dim=1)

    def training_step(self, batch, index):
        self.error(self(batch[0]).detach(), batch[1])
        self.log("error", self.error, on_epoch=True)
        return super().training_step(batch, index)


@two_devices
@pytest.mark.parametrize("activations", ["keep", "recompute", "offload"])
@pytest.mark.parametrize("places", [(0, 0, 1, 1), (1, 0, 1, 0), (0, "cpu", 1, "disk")], ids=str)
def test_tensors_cross_devices_by_themselves(places, activations):
    device_map = {f"net.{index}": place for index, place in enumerate(places)}
    trainer, _ = check(Mixing, spread(device_map=device_map, activations=activations), offloads=False)
    assert trainer.strategy.plan.device_map == device_map and parity.device_peak(1) > 0


@two_devices
def test_a_map_from_accelerate():
    accelerate = pytest.importorskip("accelerate")
    sizes = {0: STATE // 10, 1: STATE // 10, "cpu": STATE // 30}
    device_map = accelerate.infer_auto_device_map(make(), sizes, no_split_module_classes=["Residual"])
    assert {0, 1, "disk"} <= set(device_map.values())
    check(make, spread(device_map=device_map))


@pytest.mark.skipif(parity.ON_CUDA, reason="the model is smaller than CUDA's own needs")
class TestOneDevice:
    @pytest.mark.parametrize("callback", [False, True])
    @pytest.mark.parametrize("size", [16, 256])
    @pytest.mark.parametrize("share", [0.4, 0.6, 0.9])
    def test_the_budget_is_kept_and_used(self, share, size, callback):
        budget = int(share * STATE)
        check(partial(make, size), Placement(True, {"max_memory": {0: budget}}, callback), run=measured)
        assert 0.8 * budget <= parity.device_peak(0) <= budget

    def test_a_growing_batch_displaces_state(self):
        def growing(batches=None):
            sizes = [8] * 5 + [64] * 3 + [256] * 3
            generator = torch.Generator().manual_seed(0)
            return [torch.randn(2, size, WIDTH, generator=generator) for size in sizes[:batches]]

        placement = Placement(True, {"max_memory": {0: STATE // 2}})
        make = partial(Regressor, partial(stack, DEPTH, WIDTH), data=lambda **k: iter(growing(**k)))
        check(make, placement, run=measured)
        assert parity.device_peak(0) <= STATE // 2

    def test_weights_are_prefetched_though_the_activations_do_not_fit(self):
        trainer, _ = check(partial(make, 1024), Placement(True, {"max_memory": {0: STATE}}), run=measured)
        shortcuts = engine_of(trainer).meter.shortcuts
        assert trainer.strategy.plan.lookahead and shortcuts["replay"] + shortcuts["offloaded_activation"]

    def test_a_plan_that_runs_out_of_memory_gives_way_to_the_last(self):
        def run(trainer, module):
            gc.collect()
            sim.reset()
            if isinstance(trainer.strategy, OffloadStrategy):  # Another program has taken much of the budget.
                sim.set_capacity(0, int(0.55 * STATE))
            trainer.fit(module)

        trainer, _ = check(make, Placement(True, {"max_memory": {0: int(0.9 * STATE)}}), run=run)
        assert trainer.strategy.plan.resident[0] < 0.5 * STATE

    def test_unfreezing_is_planned_for(self):
        class Thawing(Regressor):
            def on_train_batch_start(self, batch, index):
                self.net[:-1].requires_grad_(index >= 4)

        make = partial(Thawing, partial(stack, DEPTH, WIDTH), data=partial(loader, batches=8, width=WIDTH))
        check(make, Placement(True, {"max_memory": {0: STATE // 2}}), run=measured)
        assert parity.device_peak(0) <= STATE // 2

    def test_one_huge_tensor_needs_little_more_than_itself_and_its_gradient(self):
        class Embedded(Regressor):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(100_000, 12)

            def forward(self, x):
                return self.net(self.table((x[:, 0].abs() * 1000).long()))

        budget = int(2.3 * 100_000 * 12 * 4)
        check(Embedded, Placement(True, {"max_memory": {0: budget}}), run=measured)
        assert parity.device_peak(0) <= budget


@pytest.mark.parametrize("accelerated", [False, True])
def test_when_all_fits_the_engine_steps_aside(accelerated):
    class Watchful(Regressor):
        def on_train_batch_start(self, batch, index):
            if index > 4:
                self.seen.append(any("_compiled_call_impl" in vars(module) for module in self.modules()))
                self.seen.append({type(param) for param in self.parameters()} == {nn.Parameter})

    trainer, _ = check(Watchful, Placement(accelerated), offloads=False, tolerance=0, gradient_clip_val=0.1)
    engine = engine_of(trainer)
    assert not engine.plan.offloads and not engine.folder.exists()
