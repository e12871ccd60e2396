"""Moving a tensor to its home keeps all that can be observed: ties, sharing, strides, class, attributes, resizing."""

import weakref
from functools import partial

import pytest
import torch
from torch import nn

from tests.compatibility.support import Around, cases, on, regressor, snapshot
from tests.compatibility.test_forks import forked, weight
from tests.fuzz.routes import keep_address
from tests.models import WIDTH, Regressor, Residual, loader, stack
from tests.parity import Placement, assert_close, check

WIDE = regressor(partial(stack, 2, hidden=1500), data=loader)
# The stock Trainer's own move to an accelerator undoes sharing, and leaves aliases behind.
ON_THE_CPU = pytest.mark.parametrize("where", ["disk", "disk-callback"])


def prepared(prepare):
    module = WIDE()
    prepare(module)
    return module


def watch(placement, prepare, look, **flags):
    """Compare what `look` returns after each step and after the run."""

    def record(trainer, module):
        module.seen.append(look(module))

    def run(trainer, module):
        trainer.fit(module)
        record(trainer, module)

    hooks = on(on_train_batch_end=record)
    check(partial(prepared, prepare), placement, run=run, callbacks=lambda: [hooks], limit_val_batches=0, **flags)


@ON_THE_CPU
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("when", ["before_fit", "between_fits"])
def test_another_process_sees_each_update_of_shared_memory(where, when):
    def run(trainer, module):
        def read_in_the_child(trainer, module):
            module.seen += [torch.tensor(ask()), weight(module).is_shared()]

        if when == "between_fits":
            trainer.fit(module)
            trainer.fit_loop.max_epochs += 1
        module.net[1].share_memory()
        with forked(partial(weight, module)) as ask:
            trainer.callbacks.append(on(on_train_batch_end=read_in_the_child))
            trainer.fit(module)
            assert_close(torch.tensor(ask()), weight(module).detach(), tolerance=0)

    check(WIDE, Placement.named(where), run=run)


@ON_THE_CPU
def test_share_memory_in_mid_run(where):
    def look(module):
        if module.global_step == 3:
            weight(module).share_memory_()
        return weight(module).is_shared()

    watch(Placement.named(where), lambda module: None, look)


LAYOUTS = {
    "transposed": lambda values: values.t().contiguous().t(),
    "every_other_column": lambda values: values.repeat_interleave(2, 1)[:, ::2],
    "padded_rows": lambda values: nn.functional.pad(values, (0, 3))[:, :-3],
    "offset": lambda values: torch.cat([values, values])[len(values) :],
}


def lay_out(layout, module):
    weight(module).data = layout(weight(module).data)


@ON_THE_CPU
@pytest.mark.parametrize("layout", **cases(LAYOUTS))
def test_strides_are_kept(where, layout):
    def look(module):
        return weight(module).stride(), weight(module).grad.stride()

    watch(Placement.named(where), partial(lay_out, layout), look)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_backward", "on_before_optimizer_step"])
@pytest.mark.parametrize("layout", **cases(LAYOUTS))
@pytest.mark.parametrize("where", ["disk", "device"])
def test_new_strides_in_mid_run(where, layout, hook):
    def change(trainer, module):
        if trainer.global_step in (1, 4):
            lay_out(layout, module)

    check(
        WIDE, Placement.named(where), callbacks=lambda: [on(**{hook: change})], max_epochs=2, accumulate_grad_batches=2
    )


class Tagged(nn.Parameter):
    def describe(self):
        return self.tag * 2


def test_identity_class_and_attributes_are_kept(placement):
    def prepare(module):
        module.net[1].up.weight = Tagged(weight(module).data)
        weight(module).tag, module.net[0].up.weight.tag = 3, 4
        module.references = [weakref.ref(param) for param in module.parameters()]

    def look(module):
        same = [reference() is param for reference, param in zip(module.references, module.parameters(), strict=True)]
        return same, isinstance(weight(module), Tagged), weight(module).describe(), module.net[0].up.weight.tag

    watch(placement, prepare, look)


@ON_THE_CPU
def test_views_of_one_flat_buffer_stay_views_of_it(where):
    def prepare(module):
        module.flat = nn.utils.parameters_to_vector(module.parameters()).detach()
        nn.utils.vector_to_parameters(module.flat, module.parameters())

    def look(module):
        module.flat.mul_(0.99)
        return snapshot(module.flat)

    watch(Placement.named(where), prepare, look)


@ON_THE_CPU
@pytest.mark.parametrize("alias", **cases({"view": lambda data: data[1:], "numpy": torch.Tensor.numpy}))
def test_an_alias_from_before_fit_stays_tied(where, alias):
    def prepare(module):
        module.alias = alias(weight(module).data)

    def look(module):
        module.alias *= 0.5
        return snapshot(module.alias)

    watch(Placement.named(where), prepare, look)


@ON_THE_CPU
def test_weights_in_a_numpy_array_stay_in_it(where):
    def prepare(module):
        module.array = weight(module).detach().numpy().copy()
        weight(module).data = torch.from_numpy(module.array)

    watch(Placement.named(where), prepare, lambda module: snapshot(module.array))


@pytest.mark.parametrize("taken", ["inside", "outside"])
@pytest.mark.parametrize("edit", [None, "weight", "view"])
def test_a_view_that_a_forward_has_kept_follows_its_weight(placement, taken, edit):
    kept = {}

    def view_of(layer):
        if layer not in kept:
            kept[layer] = layer.weight.t()[:, :]
        return kept[layer]

    class Caching(Regressor):
        def forward(self, x):
            return self.net(x) if taken == "inside" else self.net[0](x) @ view_of(self.net[1].layer)

    def change(trainer, module):
        layer = module.net[1].layer
        if edit and layer in kept:
            with torch.no_grad():
                (layer.weight if edit == "weight" else kept[layer].data).mul_(0.9)

    def net():
        return nn.Sequential(Residual(), Around(nn.Linear(WIDTH, WIDTH), lambda layer, x: x @ view_of(layer)))

    hooks = on(on_before_optimizer_step=change)
    check(regressor(net, Caching), placement, callbacks=lambda: [hooks], limit_val_batches=0)


def test_a_buffer_can_be_resized(placement):
    """Quantisation's observers do this."""

    def prepare(module):
        module.net[1].register_buffer("history", torch.ones(1 << 15))

    def look(module):
        history = module.net[1].history
        history.resize_(len(history) + 5000)[-5000:] = module.global_step
        return snapshot(history)

    def run(trainer, module):
        trainer.fit(module)
        module.seen.append(snapshot(module.net[1].history))
        del module.net[1].history

    hooks = on(on_train_batch_end=lambda _, module: module.seen.append(look(module)))
    check(partial(prepared, prepare), placement, run=run, callbacks=lambda: [hooks])


def test_a_weight_can_be_given_another_shape(placement):
    """As when a vocabulary grows."""

    class Growing(Regressor):
        def on_train_batch_start(self, batch, index):
            if index == 4:
                for param in self.net[-1].parameters():
                    param.data, param.grad = torch.cat([param.data, param.data[:2]]), None
                    self.trainer.optimizers[0].state.pop(param)

        def forward(self, x):
            return self.net(x)[:, -WIDTH:]

    check(regressor(base=Growing, data=loader), placement)


@pytest.mark.parametrize("subject", ["weight", "moment"])
def test_a_tensor_whose_address_was_asked_for_is_never_late(placement, subject):
    def look(module):
        tensor = weight(module)
        if subject == "moment":
            tensor = module.trainer.optimizers[0].state[tensor]["exp_avg"]
        if module.global_step == 4:
            module.memory = keep_address(tensor)
        return snapshot(module.memory()) if module.global_step > 4 else None

    watch(placement, lambda module: None, look)


def test_a_new_plan_leaves_version_counters_alone(placement):
    """Autograd and libraries that cache what they derive from a weight go by them."""

    def look(module):
        frozen = module.net[0].up.weight
        if module.global_step == 1:
            module.version = frozen._version
        return frozen._version - module.version

    watch(placement, lambda module: module.net[0].requires_grad_(False), look)
