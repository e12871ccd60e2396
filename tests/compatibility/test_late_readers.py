"""An update may run behind the next forward. Whoever looks between two steps must see it done all the same."""

import copy
import ctypes
import pickle
import threading
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_offload.optim.pipeline import _Lane
from tests.compatibility.architectures import gpt2
from tests.compatibility.support import cases, on, regressor, snapshot
from tests.fuzz.routes import in_thread, saved
from tests.models import WIDTH, loader
from tests.parity import Placement, check, engine_of, is_late

LARGE = 513  # A square weight of this width is just over 1 MiB.
PLACES = [("disk", LARGE), ("disk-callback", 5), ("device", LARGE), ("device-callback", 5)]


@pytest.fixture(params=PLACES, ids=lambda place: f"{place[0]}-{place[1]}")
def watch(request):
    """Give a function that trains with `look(trainer, weight)` after each step, and compares what that returns."""
    where, width = request.param

    def net():
        return nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, width), nn.Linear(width, WIDTH))

    def run(look, **hooks):
        def after_step(trainer, module):
            value = look(trainer, module.net[1].weight)
            module.seen.append(None if value is None else snapshot(value))

        hooks = {"on_train_batch_end": after_step, **hooks}
        # The first step makes the state and the next ones plan again, so only those that follow are left late.
        check(regressor(net), Placement.named(where), callbacks=lambda: [on(**hooks)], limit_val_batches=0)

    return run


def checkpointed(trainer):
    trainer.save_checkpoint("now.ckpt")
    return torch.load("now.ckpt")


def as_data(weight):
    other = torch.empty(0, device=weight.device)
    other.data = weight
    return other


def set_to(weight):
    with torch.no_grad():
        return torch.empty(0, device=weight.device).set_(weight)


def as_gradient(weight):
    other = torch.empty(weight.shape, device=weight.device)
    other.grad = weight
    return other.grad


def doubled(weight: torch.Tensor) -> torch.Tensor:
    return weight * 2


def tripled(weight):
    return weight * 3


def first_element(weight):
    """Read as a C++ extension does, which is given the object and takes its address without any operator."""
    return ctypes.c_float.from_address(torch._C._data_address(weight)).value


class Reader(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    @torch.jit.export
    def read(self):
        return self.weight * 2


def state(trainer, weight):
    return trainer.optimizers[0].state[weight]


OF_A_TENSOR = {
    "operator": lambda weight: weight + 0,
    "keyword": lambda weight: torch.sum(input=weight, dim=0),
    "in_a_list": lambda weight: torch.cat([weight]),
    "aten": torch.ops.aten.clone.default,
    "data": lambda weight: weight.data,
    "numpy": lambda weight: np.array(weight.numpy(force=True)),
    "storage": lambda weight: torch.empty(0, device=weight.device).set_(weight.untyped_storage()),
    "tensor": torch.tensor,
    "asarray": lambda weight: torch.asarray(weight, copy=True, requires_grad=False),
    "parameter": nn.Parameter,
    "variable": torch.autograd.Variable,
    "as_subclass": lambda weight: weight.as_subclass(torch.Tensor),
    "unbound_as_subclass": lambda weight: torch.Tensor.as_subclass(weight, torch.Tensor),
    "new": lambda weight: weight.new(weight),
    "as_data": as_data,
    "set_": set_to,
    "as_gradient": as_gradient,
    "dlpack": lambda weight: torch.from_dlpack(torch.to_dlpack(weight)) if weight.is_cpu else weight,
    "torchscript": lambda weight: torch.jit.script(doubled)(weight),
    "compiled": lambda weight: torch.compile(doubled, backend="aot_eager")(weight),
    "extension": lambda weight: first_element(weight) if weight.is_cpu else weight.flatten()[0].item(),
    "attributes": lambda weight: len(vars(weight)) + hasattr(weight, "missing"),
    "text": lambda weight: repr(weight).startswith("Parameter containing:\ntensor("),
    "real": lambda weight: weight.real,
    "vmap": torch.vmap(doubled),
    "func_grad": torch.func.grad(lambda weight: weight.square().sum()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "torch_save": saved,
    "safetensors": lambda weight: safetensors.torch.load(safetensors.torch.save({"w": weight}))["w"],
    "thread": lambda weight: in_thread(torch.clone, weight),
    "tensor_in_thread": lambda weight: in_thread(torch.tensor, weight),
}

OF_THE_TRAINER = {
    "state_dict": lambda trainer, _: trainer.lightning_module.state_dict()["net.1.weight"],
    "model_copy": lambda trainer, _: copy.deepcopy(trainer.lightning_module.net)[1].weight,
    "model_pickle": lambda trainer, _: saved(trainer.lightning_module.net)[1].weight,
    "forward": lambda trainer, _: trainer.lightning_module(torch.ones(WIDTH, device=trainer.strategy.root_device)),
    "gradient": lambda _, weight: weight.grad,
    "moment": lambda trainer, weight: state(trainer, weight)["exp_avg"],
    "step_count": lambda trainer, weight: int(state(trainer, weight)["step"]),
    "step_count_in_a_list": lambda trainer, weight: torch.tensor([state(trainer, weight)["step"]]),
    "moment_as_parameter": lambda trainer, weight: nn.Parameter(state(trainer, weight)["exp_avg"]),
    "optimizer_state_dict": lambda trainer, _: saved(trainer.optimizers[0].state_dict())["state"][2]["exp_avg"],
    "checkpoint_weight": lambda trainer, _: checkpointed(trainer)["state_dict"]["net.1.weight"],
    "checkpoint_moment": lambda trainer, _: checkpointed(trainer)["optimizer_states"][0]["state"][2]["exp_avg"],
}

# Each takes a handle before the step, and gives the function that reads through it afterwards.
HANDLES = {
    "data": lambda trainer, weight: weight.data.clone,
    "view": lambda trainer, weight: weight.detach()[1].clone,
    "numpy": lambda trainer, weight: weight.detach().numpy().copy if weight.is_cpu else weight.clone,
    "storage": lambda trainer, weight: (
        lambda storage=weight.untyped_storage(): torch.empty(0, device=storage.device).set_(storage)  # noqa: B008
    ),
    "scripted_module": lambda trainer, weight: torch.jit.script(Reader(weight)).read,
    "bound_method": lambda trainer, weight: weight.clone,
    "gradient": lambda trainer, weight: weight.grad.clone,
    "moment": lambda trainer, weight: state(trainer, weight).get("exp_avg", weight)[1].clone,
}


def replace_moment(trainer, weight):
    state(trainer, weight)["exp_avg"] = torch.zeros_like(state(trainer, weight)["exp_avg_sq"])


def restart_count(trainer, weight):
    state(trainer, weight)["step"] = torch.tensor(0.0)


def replace_weight(trainer, weight):
    weight.data = torch.full(weight.shape, 0.01, device=weight.device)


WRITERS = {
    "clamp": lambda _, weight: weight.data.clamp_(-0.02, 0.02),
    "init": lambda _, weight: nn.init.constant_(weight, 0.01),
    "replace_weight": replace_weight,
    "zero_gradient": lambda trainer, _: trainer.optimizers[0].zero_grad(set_to_none=False),
    "drop_gradient": lambda trainer, _: trainer.lightning_module.zero_grad(),
    "clear_state": lambda trainer, weight: state(trainer, weight).clear(),
    "drop_state": lambda trainer, _: trainer.optimizers[0].state.clear(),
    "replace_moment": replace_moment,
    "restart_count": restart_count,
    "reload_optimizer": lambda trainer, _: trainer.optimizers[0].load_state_dict(trainer.optimizers[0].state_dict()),
    "learning_rate": lambda trainer, _: trainer.optimizers[0].param_groups[0].update(lr=0.02 / trainer.global_step),
}


@pytest.mark.parametrize("where", ["disk", "device"])
def test_updates_are_late_in_these_runs(where):
    trainer = Placement.named(where).offloaded()
    trainer.fit(regressor(lambda: nn.Linear(WIDTH, WIDTH))())
    assert engine_of(trainer).meter.shortcuts["late_update"] >= 2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_updates_stay_late_until_the_next_forward(placement, precision, monkeypatch):
    """Nothing that Lightning, transformers or the engine does between two steps may wait for them."""
    late, steps, looked, complete = [], [], threading.Event(), _Lane.complete

    def held_up(lane, update):
        """With an accelerator, a thread of the host would get through the last update by itself."""
        if len(steps) == 7 and threading.current_thread() is not threading.main_thread() and not looked.wait(20):
            looked.set()
        complete(lane, update)

    def look(model, _):
        late.append(list(map(is_late, model.parameters())))
        if len(late) == 8:
            looked.set()

    def make():
        module = gpt2()
        module.model.register_forward_pre_hook(look)
        return module

    monkeypatch.setattr(_Lane, "complete", held_up)
    counting = on(on_before_optimizer_step=lambda trainer, *_: steps.append(trainer.global_step))
    placement.offloaded(precision, [counting], max_steps=8, limit_val_batches=0, gradient_clip_val=1.0).fit(make())
    assert all(late[-1])


@pytest.mark.parametrize("where", ["disk", "device"])
def test_compiled_code_that_takes_many_weights_settles(where):
    """With `fullgraph`, torch raises once it has compiled a function eight times."""

    def callbacks():
        torch.compiler.reset()
        compiled = torch.compile(tripled, backend="aot_eager", fullgraph=True)
        return [
            on(on_train_batch_end=lambda _, module: module.seen.append([compiled(each.weight) for each in module.net]))
        ]

    make = regressor(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(10))), data=partial(loader, 12))
    check(make, Placement.named(where), callbacks=callbacks, limit_val_batches=0)


@pytest.mark.parametrize("read", **cases(OF_A_TENSOR))
def test_reading_a_weight(watch, read):
    watch(lambda trainer, weight: read(weight))


@pytest.mark.parametrize("read", **cases(OF_THE_TRAINER))
def test_reading_through_the_trainer(watch, read):
    watch(read)


@pytest.mark.parametrize("take", **cases(HANDLES))
def test_reading_through_an_earlier_handle(watch, take):
    handles = []
    watch(
        lambda trainer, weight: handles.pop()(),
        on_before_optimizer_step=lambda trainer, module: handles.append(take(trainer, module.net[1].weight)),
    )


@pytest.mark.parametrize("write", **cases(WRITERS))
def test_writing(watch, write):
    def look(trainer, weight):
        if trainer.global_step < 4:
            write(trainer, weight)

    watch(look)


def test_a_state_dict_from_before_fit_stays_current(placement):
    def run(trainer, module):
        early = module.state_dict()
        # Moving a model to an accelerator leaves such tensors behind under the stock Trainer too.
        if not placement.accelerated:
            trainer.callbacks.append(on(on_train_batch_end=lambda *_: module.seen.append(copy.deepcopy(early))))
        trainer.fit(module)

    check(regressor(), placement, run=run)
