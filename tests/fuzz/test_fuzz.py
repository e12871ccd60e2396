"""Run the fuzzer, and check on the stock Trainer alone that it tells faults from rounding."""

from dataclasses import replace

import lightning as L
import pytest
import torch

from tests import parity
from tests.fuzz import campaign, ranks
from tests.fuzz.actions import Action
from tests.fuzz.comparing import SHORTCUTS, Verdict, differences, judge, train_stock
from tests.fuzz.drawing import draw, fair
from tests.fuzz.scenario import Layer, Scenario

SEEDS = range(200)


def on_a_device(layers, *actions, **fields):
    """Each action is (verb, subject, route, moment, batch), on the first block's `up.weight`."""
    made = tuple(Action(*each[:4], range(each[4], each[4] + 1), 0, "blocks.0.up.weight") for each in actions)
    return Scenario(layers, actions=made, **{"devices": 1} | fields)


# Each has shown a fault.
FOUND = {
    "new_data_before_a_checkpoint_runs_again": on_a_device(
        (Layer(call="nested"),), ("write", "weight", "rebind", "on_before_backward", 4)
    ),
    "a_checkpoint_under_another_default_dtype": on_a_device((Layer(call="checkpoint"),), precision="64-true"),
    "a_module_hook_after_a_weight_hook": on_a_device(
        (Layer(),), ("keep", "weight", "address", "weight_hook", 2), ("read", "weight", "kept", "backward_hook", 2)
    ),
    "a_write_by_address_behind_a_prefetch": on_a_device(
        (Layer(), Layer()),
        ("keep", "weight", "address", "before_forward", 3),
        ("write", "weight", "kept", "after_forward", 4),
        home="cpu",
    ),
    "a_part_of_a_gradient_in_a_retained_graph": on_a_device(
        (Layer(call="checkpoint"),),
        ("read", "grad", "view", "forward_pre_hook", 0),
        loss="weight_penalty",
        loop="retained_graph",
    ),
    "a_write_under_a_gradient_penalty": on_a_device(
        (Layer(),), ("write", "weight", "data", "after_forward", 3), loss="gradient_penalty"
    ),
    "a_stand_in_that_outlives_its_cached_copy": on_a_device(
        (Layer(),), loss="gradient_penalty", home="cpu", copies="cached_and_summed", activations="recompute"
    ),
    "a_tensor_on_the_storage_of_a_stand_in": on_a_device(
        (Layer(),),
        ("keep", "weight", "storage", "backward_hook", 1),
        ("write", "weight", "kept", "on_before_optimizer_step", 3),
        home="cpu",
    ),
    "a_write_through_an_alias_between_two_backwards": on_a_device(
        (Layer(),),
        ("keep", "weight", "address", "on_train_batch_end", 0),
        ("write", "weight", "kept", "on_after_backward", 2),
        loop="retained_graph",
    ),
    "a_part_of_the_outer_backward_in_a_reentrant_one": on_a_device(
        (Layer(), Layer(role="tied", call="nested_reentrant")),
        ("read", "grad", "aten", "activation_hook", 1),
        loss="two_forwards",
    ),
    "an_alias_between_two_checkpointed_forwards": on_a_device(
        (Layer(call="checkpoint"), Layer()),
        ("keep", "weight", "state_dict", "between_blocks", 1),
        loss="two_forwards",
        loop="two_backwards",
        precision="bf16-mixed",
    ),
    "a_write_to_a_kept_stand_in_before_the_forward": on_a_device(
        (Layer(call="reentrant"),),
        ("keep", "weight", "parameter", "activation_hook", 3),
        ("write", "weight", "kept", "before_forward", 4),
    ),
    "a_write_to_a_kept_stand_in_after_its_cast": on_a_device(
        (Layer(),),
        ("keep", "weight", "storage", "in_block", 1),
        ("write", "weight", "kept", "after_forward", 3),
        precision="bf16-mixed",
    ),
    "new_data_for_a_weight_that_a_custom_function_has_saved": Scenario(
        (Layer("function"),),
        actions=(Action("write", "weight", "restride", "forward_hook", range(7), 0, "blocks.0.up.weight"),),
    ),
    "a_write_in_a_backward_hook_before_a_replay": Scenario(
        (Layer(), Layer(role="tied")),
        devices=1,
        activations="recompute",
        actions=(Action("write", "weight", "data", "backward_hook", range(1, 2), 1, "blocks.1.up.weight"),),
    ),
    "a_write_by_address_between_two_uses_in_a_block": Scenario(
        devices=1,
        actions=(
            Action("keep", "weight", "address", "weight_hook", range(1), 0, "blocks.0.down.weight"),
            Action("write", "weight", "kept", "in_block", range(1, 2), 0, "blocks.0.down.weight"),
        ),
    ),
    "a_kept_stand_in_across_new_plans": on_a_device(
        (Layer(),),
        ("keep", "weight", "storage", "backward_pre_hook", 1),
        ("read", "weight", "kept", "after_forward", 4),
        home="budget",
    ),
    "a_write_to_a_kept_stand_in_of_a_weight_with_an_alias": on_a_device(
        (Layer(),),
        ("keep", "weight", "storage", "forward_hook", 2),
        ("write", "weight", "kept", "after_forward", 2),
        ("read", "weight", "address", "before_forward", 0),
    ),
    "new_data_under_a_stand_in_that_autograd_has_saved": on_a_device(
        (Layer(),),
        ("read", "weight", "detach", "forward_pre_hook", 3),
        ("write", "weight", "rebind", "weight_hook", 3),
        loop="retained_graph",
    ),
    "a_foreach_write_in_a_block_that_is_recorded": Scenario(
        actions=(Action("write", "weight", "foreach", "forward_pre_hook", range(1, 2), 0, "blocks.0.up.bias"),),
        devices=1,
        activations="recompute",
    ),
    "a_repeated_parameter_beside_a_late_one": Scenario(
        (Layer("experts"),), optimizer="momentum", foreach="foreach", grouping="duplicate"
    ),
    "new_strides_before_a_checkpoint_runs_again": on_a_device(
        (Layer(call="checkpoint"),), ("write", "weight", "restride", "between_blocks", 0)
    ),
    "new_data_for_a_batch_norm_before_its_backward": Scenario(
        (Layer("batch_norm"),),
        devices=1,
        actions=(Action("write", "weight", "rebind", "backward_pre_hook", range(4, 5), 0, "blocks.0.norm.weight"),),
    ),
    "an_alias_whose_block_a_new_plan_would_move": on_a_device(
        (Layer("attention", "twice"), Layer()),
        ("keep", "weight", "data", "after_forward", 3),
        ("write", "weight", "kept", "forward_pre_hook", 4),
        rows=8,
        optimizer="adamw",
        loop="retained_graph",
        accumulate=2,
        devices=2,
        home="budget",
        share=3,
    ),
    "a_write_in_backward_through_an_alias_from_the_same_forward": on_a_device(
        (Layer(),), ("keep", "weight", "data", "forward_pre_hook", 3), ("write", "weight", "kept", "activation_hook", 3)
    ),
    **{
        f"state_that_is_loaded_inside_a_block_after_{route}_{optimizer}": on_a_device(
            (Layer(),),
            (verb, "state", route, "in_block", 3),
            ("write", "state", "load_state_dict", "forward_pre_hook", 5),
            optimizer=optimizer,
            home="cpu",
        )
        for verb, route in (("keep", "as_subclass"), ("write", "restride"))
        for optimizer in ("adamax", "unknown_class")
    },
    "state_that_is_loaded_inside_a_block": on_a_device(
        (Layer(),), ("write", "state", "load_state_dict", "in_block", 2), optimizer="fused_adamw", home="cpu"
    ),
}


class Rounding(L.Callback):
    """Moves each gradient and weight by about as much as another kernel or order of sums would."""

    def __init__(self, precision):
        dtypes = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
        self.noise = torch.finfo(dtypes[precision.partition("-")[0]]).eps / 2
        self.generator = torch.Generator().manual_seed(0)

    def _disturb(self, tensor, noise):
        factors = 1 + noise * (2 * torch.rand(tensor.shape, generator=self.generator, dtype=torch.float64) - 1)
        tensor.data.copy_(tensor.data.cpu() * factors)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if param.grad is not None:
                self._disturb(param.grad, self.noise)
                if param.element_size() > 2:
                    self._disturb(param, torch.finfo(param.dtype).eps)


class StaleWeight(L.Callback):
    """For one forward and backward, one weight is that of the step before."""

    def on_train_batch_start(self, trainer, module, batch, index):
        weight = module.net.blocks[0].up.weight
        if index == 3:
            self.other = weight.data.clone()
        elif index == 4:
            self._swap(weight)

    def on_after_backward(self, trainer, module):
        if module.batches == 4:
            self._swap(module.net.blocks[0].up.weight)

    def _swap(self, weight):
        weight.data, self.other = self.other, weight.data


class LostMicroBatch(L.Callback):
    def on_after_backward(self, trainer, module):
        if module.batches == 4:
            module.net.blocks[0].up.weight.grad = None


def test_no_seed_differs_and_each_shortcut_is_taken():
    differing, reached = campaign.run(SEEDS)
    assert not differing, f"See why with: python -m tests.fuzz --shrink --seed {differing[0]}"
    assert reached["compared"] >= 0.95 * len(SEEDS)
    assert not [name for name in SHORTCUTS if not reached[name]]


def test_no_seed_differs_on_two_ranks():
    seeds = range(100, 130)
    differing, reached = ranks.run(seeds)
    assert not differing, "See why with: python -m tests.fuzz.ranks --shrink --verbose --seeds 100 130"
    assert reached["compared"] >= 0.7 * len(seeds)
    assert reached["joint_update"] >= reached["compared"] / 2


def test_a_write_to_a_kept_stand_in_reaches_a_weight_that_the_ranks_share():
    target = "blocks.0.norm.weight"
    keep = ranks.Action("keep", "weight", "storage", "in_block", range(4, 5), 0, target)
    write = ranks.Action("write", "weight", "kept", "in_block", range(5, 6), 0, target, rank=1)
    with ranks.Judge() as judge:
        verdict = judge(ranks.fair(ranks.TwoRanks(devices=min(1, parity.DEVICE_COUNT - 1), actions=(keep, write))))
    assert not verdict.difference and "shared_extent" in verdict.reached


@pytest.mark.parametrize("name", FOUND)
def test_what_the_fuzzer_has_found_stays_fixed(name):
    verdict = judge(FOUND[name])
    assert not (verdict.difference or verdict.refusal), verdict.details


@pytest.mark.parametrize("seed", range(30))
def test_rounding_raises_no_alarm(seed):
    scenario = draw(seed)
    rounded = train_stock(scenario, [Rounding(scenario.precision)])
    assert not differences(rounded, train_stock(scenario), scenario.precision)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(
    ("fault", "accumulate", "precision"),
    [(StaleWeight, 1, "32-true"), (LostMicroBatch, 2, "32-true"), (LostMicroBatch, 2, "bf16-mixed")],
)
def test_one_fault_in_one_tensor_shows(fault, accumulate, precision, optimizer):
    scenario = Scenario((Layer(),) * 3, optimizer=optimizer, precision=precision, accumulate=accumulate, batches=8)
    assert differences(train_stock(scenario, [fault()]), train_stock(scenario), precision)


def test_shrinking_leaves_only_what_the_failure_needs():
    needed = Action("write", "grad", "rebind", "forward_hook", range(8), 1, "blocks.1.up.weight", by_attribute=True)
    layers = (Layer("dropout", "frozen"), Layer("attention", "twice", "checkpoint"), Layer(home="cpu"))
    start = Scenario(
        layers, optimizer="adamw", accumulate=2, clip="norm", actions=(replace(needed, route="data"), needed)
    )

    def judge(scenario):
        acts = any(action.route == "rebind" and 5 in action.batches for action in scenario.actions)
        twice = any(layer.role == "twice" for layer in scenario.layers)
        return Verdict("differs" if acts and twice and scenario.accumulate > 1 else None)

    left = Action("write", "grad", "rebind", "forward_hook", range(5, 6), 0, "blocks.0.up.weight")
    assert campaign.shrink(start, judge(start), judge)[0] == Scenario(
        (Layer(role="twice"),), accumulate=2, actions=(left,)
    )


def test_writes_to_a_kept_stand_in_and_to_an_alias_are_refused_together():
    scenario = on_a_device(
        (Layer(),),
        ("keep", "weight", "storage", "forward_hook", 2),
        ("keep", "weight", "data", "step_post_hook", 0),
        ("write", "weight", "kept", "on_train_batch_start", 3),
    )
    assert "was written both" in judge(scenario).difference
    assert fair(scenario) != scenario


def test_step_hooks_run_as_often_in_a_process_that_has_made_no_adamw():
    look = Action("read", "grad", "operator", "step_pre_hook", range(6), 0, "blocks.0.up.weight")
    with campaign.Judge() as fresh:
        verdict = fresh(Scenario(optimizer="unknown_subclass", devices=1, actions=(look,)))
    assert not verdict.difference and not verdict.refusal
