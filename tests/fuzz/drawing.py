"""Turn a seed into a scenario that the stock Trainer accepts, and on which offloading promises the same results."""

import random
from dataclasses import replace

from tests.fuzz import actions, module, networks, optimizers, routes
from tests.fuzz.actions import Action
from tests.fuzz.scenario import Layer, Scenario
from tests.parity import DEVICE_COUNT


class _Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, choices, otherwise):
        return self.choice(list(choices)) if self.chance(probability) else otherwise


def draw(seed):
    dice = _Dice(seed)
    # Whatever is odd may rule a shortcut out, so many seeds have little of it.
    odd = dice.choice([0.1, 0.3, 0.6])
    devices = min(dice.choice([0, 0, 0, 0, 1, 1, 1, 2]), DEVICE_COUNT)
    home = dice.choice(["cpu", "cpu", "disk", "budget", "budget"] if devices else ["disk"] * 7 + ["budget"])
    homes = ["disk", "cpu", *range(devices)]
    layers = [
        Layer(
            dice.maybe(odd + 0.2, networks.KINDS, "plain"),
            dice.maybe(odd, networks.ROLES, "trains"),
            dice.maybe(odd, networks.CALLS, "direct"),
            None if home == "budget" else dice.maybe(0.8 if devices > 1 else 0.2, homes, None),
        )
        for _ in range(dice.choice([1, 2, 2, 2, 3, 3]))
    ]
    accumulate = dice.choice([1, 1, 1, 2, 2, 3])
    scenario = Scenario(
        layers=tuple(layers),
        head=dice.maybe(odd, networks.HEADS, "plain"),
        # The RAM budget can tell only megabytes apart.
        width=192 if home == "budget" and not devices else dice.choice([7, 16, 16, 40]),
        rows=dice.choice([8, 16, 48]),
        loss=dice.maybe(odd, module.LOSSES, "plain"),
        optimizer=dice.maybe(0.7, optimizers.OPTIMIZERS, "adamw"),
        foreach=dice.maybe(0.2, ["foreach", "for_loop"], "default"),
        grouping=dice.maybe(odd, optimizers.GROUPINGS, "plain"),
        scheduler=dice.maybe(0.3, optimizers.SCHEDULERS, None),
        loop=dice.maybe(odd, module.AUTOMATIC_LOOPS + module.MANUAL_LOOPS, "automatic"),
        precision=dice.choice(["32-true"] * 6 + ["bf16-mixed"] * 3 + ["16-mixed", "bf16-true", "64-true"]),
        batches=dice.choice([6, 6, 7, 8]) + 2 * (accumulate - 1),
        epochs=dice.choice([1, 1, 2]),
        accumulate=accumulate,
        clip=dice.maybe(0.4, ["norm", "norm", "value"], None),
        validates=dice.chance(0.2),
        grows=dice.chance(0.1),
        overflows=dice.chance(0.5),
        devices=devices,
        home=home,
        share=dice.choice([0.2, 0.5, 0.8, 20.0]) if home == "budget" else 0.5,
        callback=dice.chance(0.3),
        activations=dice.choice(["auto", "auto", "keep", "offload", "recompute", "recompute"]),
        thresholds=dice.maybe(0.15, ["released"], "lowered"),
    )
    scenario = replace(
        scenario,
        embeds=dice.maybe(0.25, ["table", "tied_table"], None),
        copies=dice.maybe(0.6 * bool(devices) * (home != "budget"), ["cached", "summed", "cached_and_summed"], None),
    )
    names = scenario.parameter_names()
    drawn = [each for _ in range(dice.choice([0, 0, 0, 1, 1, 1, 2, 3, 6])) for each in _actions(dice, scenario, names)]
    return fair(replace(scenario, actions=tuple(dict.fromkeys(drawn))))


def _actions(dice, scenario, names):
    """Draw one read or write, or an alias that is kept and then used."""
    verb = dice.choice(["read", "read", "write", "write", "keep"])
    subject = dice.choice(["weight", "weight", "grad", "grad", "state"])
    place = dice.randrange(len(scenario.layers))
    nearby = [name for name in names if name.startswith(f"blocks.{place}.")]
    target = dice.choice(dice.choice([names, nearby, [name for name in nearby if name.endswith("up.weight")]]))
    table = {"read": routes.READS, "write": routes.WRITES, "keep": routes.ALIASES}[verb]
    route = dice.choice([*table, "data", *2 * actions.OWNER_ROUTES[verb, subject]])

    def timed(verb, route):
        moments = [actions.QUIET_MOMENTS, actions.STEP_MOMENTS, actions.BLOCK_MOMENTS, actions.PARAMETER_MOMENTS]
        (group,) = dice.choices(moments, [4, 2, 4, 1])
        start, end = dice.randrange(scenario.batches), scenario.batches + 1
        spans = [range(end), range(start, end), range(start, start + 1), range(start % 2, end, 2)]
        batches = dice.choice(spans + [range(start // 2, start // 2 + 1)] * 3 * (verb == "keep"))
        by_attribute = subject != "state" and dice.chance(0.5)
        return Action(verb, subject, route, dice.choice(group), batches, place, target, by_attribute)

    uses = dice.choice([["read"], ["read"], ["write"], ["read", "write"]]) if verb == "keep" else []
    return [timed(verb, route), *(timed(use, "kept") for use in uses)]


def fair(scenario):
    """Take out what stock refuses, what the docs say may differ, and what has no single right answer."""
    for applies, words in _exclusions(scenario):
        if applies:
            scenario = scenario.without(words)
    # torch's two loops step a duplicate differently, and the default goes by the device. With Nesterov's momentum,
    # the foreach loop uses the gradient as scratch space.
    needs_a_loop = (scenario.grouping, scenario.foreach) == ("duplicate", "default") or scenario.optimizer == "nesterov"
    # A map that puts tied weights on two devices is refused.
    homes = [None, "disk", "cpu", *range(1 if scenario.devices > 1 and "tied" in str(scenario) else scenario.devices)]
    return replace(
        scenario,
        layers=tuple(layer if layer.home in homes else replace(layer, home=None) for layer in scenario.layers),
        actions=tuple(action for action in scenario.actions if _is_fair(action, scenario)),
        foreach="for_loop" if needs_a_loop else scenario.foreach,
    )


def _exclusions(scenario):
    scaled, fused = scenario.precision == "16-mixed", scenario.optimizer == "fused_adamw"
    return [
        # Each device has its own generator, and the callback serves one device.
        (scenario.devices > 1, ["dropout", "callback"]),
        # A custom function's arguments must lie on one device: see docs/compatibility.md.
        (scenario.devices > 1, ["fused_head"]),
        # docs/precision.md lists where loss scaling differs from stock.
        (scaled, ["fused_adamw", "duplicate", "two_optimizers"]),
        (scaled and scenario.loop in module.MANUAL_LOOPS, ["clip"]),
        # Nothing undoes the scale of a gradient that no optimizer has, or of one that a skipped batch leaves.
        (scaled, ["leaves_out", "skips_batch"]),
        (not scaled, ["overflows"]),
        # A CPU is slow in float16.
        (scaled, ["width"] * (scenario.width > 16)),
        (fused and scenario.precision == "bf16-mixed", ["clip"]),
        # The fused kernel ignores strides.
        (fused, ["foreach", "duplicate", "restride", "transposed"]),
        (scenario.precision == "bf16-true" and scenario.optimizer not in optimizers.SGDS, ["optimizer"]),
        # A scheduler knows only the groups that it was made with, and Adagrad makes its state in the constructor.
        (scenario.grouping == "adds_group", ["scheduler", "adagrad"]),
        # torch.func refuses the function that carries these hooks.
        (scenario.loss == "jvp", ["backward_pre_hook", "backward_hook"]),
    ]


_LEFT_ON_THE_DEVICE = ("storage", "parameter")


def _is_fair(action, scenario):
    if action.moment in actions.PARAMETER_MOMENTS and action.route in ("total_norm", "clip"):
        return False
    if (action.verb, action.subject, action.route) == ("write", "weight", "kept") and scenario.devices:
        # A stand-in's memory and another alias can't both be written: see docs/compatibility.md.
        keepers = [x for x in scenario.actions if (x.verb, x.subject, x.target) == ("keep", "weight", action.target)]
        if len(keepers) > 1 and any(each.route in _LEFT_ON_THE_DEVICE for each in keepers):
            return False
    versioned = action.route in (*routes.VERSIONED_WRITES, "load_state_dict")
    if (action.verb, action.subject) == ("write", "weight") and versioned:
        # Backward needs no bias of a linear layer, and under autocast it has a cast of the weight.
        cast = scenario.precision.endswith("mixed") and action.target.endswith("down.weight")
        needless = cast or action.target.endswith(("up.bias", "down.bias", "centre"))
        return needless or (action.moment in actions.QUIET_MOMENTS and scenario.loop != "two_backwards")
    return True
