"""A guard hears of every use of its tensor and changes nothing about it: see Note [Guards]."""

import copy
import pickle
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn

from lightning_offload.compat.torch import internal, plain_torch
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access, Watcher
from tests import parity
from tests.models import Regressor, loader


class Listener(Watcher):
    def __init__(self):
        self.heard, self.handed = [], False

    def before(self, tensor, access):
        self.heard.append(access)

    def handed_out(self, tensor, address):
        self.handed = True


class Custom(nn.Parameter):
    def doubled(self):
        return 2 * self


class Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.zeros(())


@pytest.fixture
def guarded():
    param, listener = Custom(torch.arange(6.0).view(2, 3).clone()), Listener()
    param.label = "mine"
    guards.guard(param, listener)
    yield param, listener
    guards.unguard(param)


READS = {
    "method": lambda p: p.sum(),
    "function": torch.exp,
    "operator": lambda p: 1 - p,
    "in_a_list": lambda p: torch.cat([torch.ones(1, 3), p]),
    "by_keyword": lambda p: torch.add(torch.ones(3), other=p),
    "aten": lambda p: torch.ops.aten.neg.default(p),
    "list": lambda p: p.tolist(),
}
WRITES = {
    "in_place": lambda p: p.mul_(2),
    "item": lambda p: p.__setitem__(0, 5),
    "out": lambda p: torch.neg(torch.ones(2, 3), out=p),
    "init": nn.init.ones_,
    "foreach": lambda p: torch._foreach_add_([p], 1),
    "set_data": lambda p: setattr(p, "data", torch.ones(2, 3)),
    "renorming_embedding": lambda p: nn.functional.embedding(torch.tensor([1]), p, max_norm=1.0),
}
ALIASES = {
    "data": lambda p: p.data,
    "detach": lambda p: p.detach().sum(),
    "index": lambda p: p[0],
    "transpose": lambda p: p.T,
    "storage": lambda p: p.untyped_storage().nbytes(),
    "address": lambda p: p.data_ptr() > 0,
}
OTHERS = {
    "own_method": lambda p: p.doubled(),
    "dlpack": lambda p: torch.from_dlpack(torch.to_dlpack(p)),
    "custom_function": Same.apply,
    "deepcopy": lambda p: copy.deepcopy(p).data,
    "pickle": lambda p: pickle.loads(pickle.dumps(p)).data,
    "tensor": lambda p: torch.as_tensor(p, dtype=torch.float64),
}
USES = READS | WRITES | ALIASES | OTHERS


def test_guards_work_on_this_python_and_torch():
    assert guards.work()


@pytest.mark.parametrize("name", USES)
def test_a_use_is_heard_and_gives_what_it_would(guarded, name):
    (param, listener), plain = guarded, Custom(torch.arange(6.0).view(2, 3).clone())
    with torch.no_grad():
        actual, expected = USES[name](param), USES[name](plain)
    heard = set(listener.heard)
    assert heard and guards.is_guarded(param)
    if name not in OTHERS:
        assert (heard == {Access.READ}) == (name in READS) and (listener.handed or name not in ALIASES)
    guards.unguard(param)
    torch.testing.assert_close((actual, param), (expected, plain), rtol=0, atol=0)


def test_metadata_and_the_engines_own_code_pass_unheard(guarded):
    param, listener = guarded
    assert (param.shape, param.dtype, len(param), param.grad, param.label) == ((2, 3), torch.float32, 2, None, "mine")
    assert {param: 1}[param] == 1
    for context in (internal, plain_torch):
        with context():
            assert param.sum() == 15
    assert not listener.heard


def test_the_object_keeps_its_class_its_attributes_and_its_place_in_autograd(guarded):
    param, listener = guarded
    assert all(isinstance(param, kind) for kind in (Custom, nn.Parameter, Tensor)) and guards.class_of(param) is Custom
    (3 * param).sum().backward()
    assert (param.grad == 3).all() and vars(param) == {"label": "mine"} and guards.owner_of(param) is listener
    guards.unguard(param)
    assert type(param) is Custom and guards.owner_of(param) is None


def test_a_call_that_raises_leaves_the_guard_on(guarded):
    with pytest.raises(RuntimeError, match="invalid for input"):
        guarded[0].view(7)
    assert guards.is_guarded(guarded[0])


def test_the_check_notices_where_native_code_would_pass_unheard(monkeypatch):
    monkeypatch.setattr(torch, "to_dlpack", lambda tensor: None)
    assert not guards.work.__wrapped__()


@pytest.mark.parametrize("where", ["disk", "device", "device_disk"])
@pytest.mark.parametrize(
    ("activations", "flags"),
    [("auto", {"accumulate_grad_batches": 2}), ("recompute", {"precision": "bf16-mixed", "tolerance": 1e-4})],
    ids=["accumulating", "recomputing"],
)
def test_training_without_guards(monkeypatch, where, activations, flags):
    def look(trainer, module, *args):
        tensors = [each for param in module.parameters() for each in (param, param.grad) if each is not None]
        assert not any(map(guards.is_guarded, tensors))

    monkeypatch.setattr(guards, "work", lambda: False)
    trainer, _ = parity.check(
        partial(Regressor, data=partial(loader, batches=4)),
        parity.Placement.named(where, activations=activations),
        callbacks=lambda: [LambdaCallback(on_after_backward=look, on_train_batch_end=look)],
        gradient_clip_val=0.5,
        **flags,
    )
    shortcuts = parity.engine_of(trainer).meter.shortcuts
    assert shortcuts["late_update"] == shortcuts["held_gradient"] == 0
