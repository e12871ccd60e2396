"""Results that the model's own checkpointing doesn't have to compute again."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_offload.engine import reuse
from tests.compatibility.architectures import bert_lora, gpt2
from tests.compatibility.support import Around, between, cases, regressor
from tests.models import WIDTH, Regressor, Residual, loader
from tests.parity import Placement, check, engine_of

# The first steps only learn what is worth keeping.
LONG = {"max_steps": 8, "limit_val_batches": 0}
EIGHT = partial(loader, batches=8)


@pytest.fixture(autouse=True)
def every_result_is_worth_keeping(monkeypatch):
    monkeypatch.setattr(reuse, "_SECONDS_PER_CALL", -1.0)


def checkpointed(layer, **options):
    call = partial(checkpoint, **{"use_reentrant": False, **options})
    return regressor(lambda: between(Around(layer(), call), Around(layer(), call)), data=EIGHT)


def reused(make, placement=None, **flags):
    trainer, _ = check(make, placement or Placement.named("disk"), **LONG, **flags)
    return engine_of(trainer).meter.reused


class Drifting(nn.Linear):
    """Its second run has other operands than its first, and no version counter says so."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("mix", torch.eye(WIDTH))

    def forward(self, x):
        self.mix.data[0, 1] += 0.25
        return super().forward(x).tanh() @ self.mix.clone() * x


def same_bytes(layer, x):
    x, square = layer(x), layer.weight
    product = partial(torch.addmm, layer.bias)
    return (x @ square).sin() * (x @ square.T).cos() * product(x, square).tanh() * product(x, square, alpha=2).sin()


def conjugated(layer, x):
    z, square = torch.complex(x, layer(x)), torch.complex(layer.weight, layer.weight.T)
    return (z @ square.T).real * (z @ square.T.conj()).imag


def attention(layer, x):
    heads = layer(x).view(1, -1, 2, WIDTH // 2).transpose(1, 2)
    attend = partial(nn.functional.scaled_dot_product_attention, heads, heads, heads)
    return (attend() * attend(is_causal=True)).transpose(1, 2).reshape(x.shape)


LAYERS = {
    "dropout_and_batch_norm": partial(Residual, dropout=0.3, norm=nn.BatchNorm1d),
    "edited_in_place": lambda: Around(nn.Linear(WIDTH, WIDTH), lambda layer, x: layer(x).mul_(2).add_(1).sin()),
    "called_twice": lambda: Around(nn.Linear(WIDTH, WIDTH), lambda layer, x: layer(x).relu_() * layer(x).sin()),
    "drifting": Drifting,
    "convolution": lambda: Around(nn.Conv1d(3, 3, 3, padding=1), lambda conv, x: conv(x.view(-1, 3, 4)).flatten(1) * x),
    **{
        call.__name__: lambda call=call: Around(nn.Linear(WIDTH, WIDTH), call)
        for call in (same_bytes, conjugated, attention)
    },
}


@pytest.mark.parametrize("layer", **cases(LAYERS))
@pytest.mark.parametrize("reentrant", [True, False])
def test_the_second_run_gets_what_it_would_compute(layer, reentrant):
    assert reused(checkpointed(layer, use_reentrant=reentrant))


@pytest.mark.parametrize("where", ["disk", "disk-callback"])
@pytest.mark.parametrize("flags", [{"precision": "bf16-mixed"}, {"accumulate_grad_batches": 2}], ids=str)
def test_trainer_flags(where, flags):
    assert reused(checkpointed(Residual), Placement.named(where), gradient_clip_val=0.1, **flags)


@pytest.mark.parametrize("make", [gpt2, bert_lora])
def test_models(make):
    def build():
        module = make()
        module.model.gradient_checkpointing_enable({"use_reentrant": False})
        return module

    assert reused(build, tolerance=1e-4)


def test_hooks_see_both_runs():
    def make():
        module = checkpointed(Residual)()
        module.net[1].layer.up.register_forward_hook(lambda _, __, output: module.seen.append(output.detach().clone()))
        return module

    trainer, module = check(make, Placement.named("disk"), **LONG)
    assert len(module.seen) == 16 and engine_of(trainer).meter.reused


def test_the_models_own_selective_checkpointing():
    def policy(context, op, *args, **kwargs):
        saved = op is torch.ops.aten.gelu.default
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    assert reused(checkpointed(Residual, context_fn=partial(create_selective_checkpoint_contexts, policy)))


def test_code_that_is_compiled_in_mid_run():
    class Compiling(Regressor):
        def forward(self, x):
            if self.global_step == 6:
                torch.compiler.reset()
                x = torch.compile(lambda x: (x @ x.T @ x).sin(), backend="aot_eager", fullgraph=True)(x)
            return super().forward(x)

    make = checkpointed(Residual)
    assert reused(partial(Compiling, **make.keywords))


@pytest.mark.parametrize(
    ("make", "placement"),
    [
        (regressor(data=EIGHT), Placement.named("disk")),
        (checkpointed(Residual), Placement.named("disk", activations="recompute")),
        (checkpointed(Residual), Placement.named("device")),
    ],
    ids=["no_checkpointing", "another_policy", "an_accelerator"],
)
def test_other_runs_are_left_alone(make, placement):
    assert not reused(make, placement)


def test_torch_has_its_own_kernels_again_after_a_run():
    def is_registered():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")

    during = []

    def make():
        module = checkpointed(Residual)()
        module.on_train_batch_end = lambda *_: during.append(is_registered())
        return module

    reused(make)
    assert during[-1] and not is_registered()
