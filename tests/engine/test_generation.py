"""Weights that stay where they compute while a validation step generates."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_offload.storage.pool import Pool
from tests import parity
from tests.models import ADAMW, Regressor, loader, stack
from tests.parity import Placement, check, engine_of

WIDTH, DEPTH, TOKENS = 256, 12, 10
WEIGHTS = 4 * sum(param.numel() for param in stack(DEPTH, WIDTH).parameters())
# On CUDA, cuBLAS and the allocator's segments take more than this model does.
SLACK = 128 << 20 if parity.ON_CUDA else 0


class Generating(Regressor):
    """`moved` has the bytes that were fetched for each token of the last validation step."""

    def __init__(self, depth=3, batches=4, size=4, optimizer=ADAMW):
        data = partial(loader, batches=batches, size=size, width=WIDTH)
        super().__init__(partial(stack, depth, WIDTH), optimizer, data)

    def validation_step(self, batch, index):
        x, self.moved, self.cache = batch[0][:1], [], []
        for token in range(TOKENS):
            before = self.fetched()
            self.before_token(token)
            x = torch.tanh(self(x))
            self.moved.append(self.fetched() - before)
        self.seen.append(x.cpu())
        del self.cache

    def before_token(self, token):
        pass

    def fetched(self):
        owners = [each for each in (self.trainer.strategy, *self.trainer.callbacks) if hasattr(each, "engine")]
        return sum(each.engine.meter.disk_read + each.engine.meter.to_device for each in owners)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_each_weight_is_fetched_twice_and_training_goes_on(placement, precision):
    flags = {"max_epochs": 2, "num_sanity_val_steps": 1, "precision": precision}
    # Every kernel rounds this update alike. Ten tokens in bf16 would magnify the last bit of a weight.
    _, module = check(partial(Generating, optimizer=partial(torch.optim.SGD, lr=2**-4)), placement, **flags)
    assert module.moved[0] > 0 and not any(module.moved[2:])
    assert module.moved[0] >= module.moved[1] / 2  # The batch before has left nothing behind.


def test_the_cpu_casts_each_weight_twice(monkeypatch):
    class Counting(Generating):
        def fetched(self):
            return len(casts)

    casts, take = [], Pool.take
    monkeypatch.setattr(Pool, "take", lambda *args: casts.append(None) or take(*args))
    Placement.named("disk").offloaded("bf16-mixed").fit(module := Counting())
    assert module.moved == [7, 7] + [0] * (TOKENS - 2)


def test_one_pass_keeps_nothing(placement):
    trainer, _ = check(Regressor, placement)
    assert not engine_of(trainer).meter.shortcuts["kept_for_generation"]


@pytest.mark.parametrize("edit", ["in place", "through data", "through an alias"])
def test_an_edit_between_tokens_is_seen(placement, edit):
    class Editing(Generating):
        def before_token(self, token):
            weight = self.net[1].up.weight
            if token == 3:
                self.alias = weight.data if edit == "through an alias" else None
            if token in (4, 6):
                {"in place": weight, "through data": weight.data, "through an alias": self.alias}[edit].neg_()

    # Stock autocast would go on with its own stale cast.
    check(Editing, placement, max_epochs=2, inference_mode=False)


@pytest.mark.parametrize("where", ["disk", "device"])
def test_an_edit_reaches_the_casts(where):
    class Editing(Generating):
        def before_token(self, token):
            if token == 4:
                self.net[1].up.weight.neg_()
                torch.clear_autocast_cache()

    check(Editing, Placement.named(where), precision="bf16-mixed", tolerance=1e-3)


def measured(trainer, module):
    gc.collect()  # The stock run's tensors.
    parity.reset_devices()
    trainer.fit(module)


def test_weights_make_way_for_a_growing_cache_on_the_device():
    budget = WEIGHTS + SLACK

    class Growing(Generating):
        def before_token(self, token):
            self.cache.append(torch.empty(WEIGHTS // 25, dtype=torch.uint8, device=self.device))

    placement = Placement.named("device", max_memory={0: budget})
    _, module = check(partial(Growing, DEPTH, size=64), placement, run=measured, max_epochs=2)
    assert parity.device_peak(0) <= budget
    assert SLACK or module.moved[2] < min(0.8 * module.moved[0], module.moved[-1])


@pytest.mark.skipif(parity.ON_CUDA, reason="the budget is smaller than cuBLAS's workspace")
@pytest.mark.parametrize("every", [8, 7], ids=["after a step", "between its batches"])
def test_sums_of_gradients_give_their_room_only_when_empty(every):
    flags = {"accumulate_grad_batches": 2, "val_check_interval": every, "limit_val_batches": 1}
    with parity.keeping_copies(summed=True):
        placement = Placement.named("device", max_memory={0: int(1.9 * WEIGHTS)})
        trainer, module = check(partial(Generating, DEPTH, batches=every + 2), placement, run=measured, **flags)
    assert any(module.moved[2:]) == (every == 7) and parity.device_peak(0) <= 1.9 * WEIGHTS
    assert engine_of(trainer).meter.shortcuts["summed_gradient"]


@pytest.mark.skipif(parity.ON_CUDA, reason="the budget is smaller than cuBLAS's workspace")
def test_single_tokens_get_the_room_of_the_logits_and_a_long_pass_gets_it_back():
    class Language(Generating):
        def __init__(self):
            super().__init__(DEPTH)
            self.data = lambda batches=4: DataLoader(torch.ones(batches, 64, dtype=torch.long))

        def loss(self, batch):
            hidden = self(batch.unsqueeze(-1) * torch.linspace(0, 1, WIDTH, device=self.device))
            torch.empty(WEIGHTS // 2, dtype=torch.uint8, device=self.device)  # As logits do.
            return hidden.square().mean()

        def validation_step(self, batch, index):
            torch.accelerator.reset_peak_memory_stats(0)  # No plan could foresee the first batch's needs.
            tokens = [torch.ones(1, WIDTH, device=self.device)]
            super().validation_step(tokens, index)
            self.log("val_loss", self.loss(batch))
            super().validation_step(tokens, index)
            self.peak = torch.accelerator.max_memory_reserved(0)

    budget = int(1.2 * WEIGHTS)
    _, module = check(Language, Placement.named("device", max_memory={0: budget}), run=measured, limit_val_batches=1)
    assert module.moved[-1] < 0.5 * WEIGHTS < module.moved[0] and module.peak <= budget


def test_the_next_plan_does_not_count_the_kept_weights():
    def last_plan(**flags):
        trainer = Placement.named("device").offloaded(val_check_interval=1, **flags)
        measured(trainer, Generating(DEPTH))
        return trainer.strategy.plan, engine_of(trainer).meter.shortcuts["kept_for_generation"]

    (plain, _), (plan, kept) = last_plan(limit_val_batches=0), last_plan(limit_val_batches=1)
    assert kept and plan.overhead[0] == pytest.approx(plain.overhead[0], abs=WEIGHTS / 10)


def test_an_error_in_a_token_frees_the_weights(placement):
    class Failing(Generating):
        def before_token(self, token):
            if token == 4:
                self.groups = engine_of(self.trainer)._controller.executor.groups
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        placement.offloaded().fit(module := Failing())
    assert module.groups and not any(group.weights.kept or group.weights.cached_bytes for group in module.groups)
