"""What one run of the fuzzer does. Each field's default is its plainest value."""

from dataclasses import astuple, dataclass, fields, replace

import torch

from tests.fuzz.actions import Action
from tests.fuzz.networks import Network


@dataclass(frozen=True)
class Layer:
    kind: str = "plain"
    role: str = "trains"
    call: str = "direct"
    home: str | int | None = None  # Its entry in the device map.

    def __str__(self):
        changes = [str(value) for _, value in _changes(self)]
        return "+".join(changes) or "plain"


@dataclass(frozen=True)
class Scenario:
    # The model
    layers: tuple[Layer, ...] = (Layer(),)
    head: str = "plain"
    embeds: str | None = None
    width: int = 16
    rows: int = 16
    loss: str = "plain"
    # The optimizer
    optimizer: str = "sgd"
    foreach: str = "default"
    grouping: str = "plain"
    scheduler: str | None = None
    # The loop
    loop: str = "automatic"
    precision: str = "32-true"
    batches: int = 6
    epochs: int = 1
    accumulate: int = 1
    clip: str | None = None
    validates: bool = False
    grows: bool = False
    overflows: bool = False
    # The placement
    devices: int = 0  # With none, the CPU computes.
    home: str = "disk"  # Of all that no layer's `home` names. With "budget", the engine chooses.
    share: float = 0.5  # The part of the training state that a budget has room for.
    copies: str | None = None  # Those on the device, in place of what the cost model would choose.
    callback: bool = False
    activations: str = "auto"
    thresholds: str = "lowered"

    actions: tuple[Action, ...] = ()

    def __str__(self):
        changes = [f"{name}={value}" for name, value in _changes(self) if name not in ("layers", "actions")]
        lines = [" ".join([f"layers=[{', '.join(map(str, self.layers))}]", *changes]), *map(str, self.actions)]
        return "\n".join(f"    {line}" for line in lines)

    @property
    def clipping(self):
        return {"norm": 0.25, "value": 0.01}[self.clip], self.clip

    def parameter_names(self):
        with torch.random.fork_rng([]):
            network = Network(replace(self, width=2), print, int)
        return [name for name, param in network.named_parameters(remove_duplicate=False) if param.numel()]

    def without(self, words):
        """Drop each action that one of the words describes, and reset each field that has one as its name or value."""
        layers = tuple(_reset(layer, words) for layer in self.layers)
        actions = tuple(action for action in self.actions if not set(astuple(action)) & set(words))
        return _reset(replace(self, layers=layers, actions=actions), words)._with_known_targets()

    def simpler(self):
        """Yield the scenarios that are one step plainer, the largest steps first."""
        if len(self.actions) > 1:
            yield replace(self, actions=())
        for index in range(len(self.actions)):
            yield replace(self, actions=_spliced(self.actions, index))
        for index in reversed(range(len(self.layers)) if len(self.layers) > 1 else ()):
            yield self._without_layer(index)
        for name, _ in _changes(self):
            if name not in ("layers", "actions"):
                yield _reset(self, [name])
        for index, layer in enumerate(self.layers):
            for name, _ in _changes(layer):
                yield replace(self, layers=_spliced(self.layers, index, _reset(layer, [name])))._with_known_targets()
        for index, action in enumerate(self.actions):
            plainer = [replace(action, by_attribute=False)]
            if len(action.batches) > 1:
                half = len(action.batches) // 2
                plainer += [replace(action, batches=part) for part in (action.batches[:half], action.batches[half:])]
            yield from (replace(self, actions=_spliced(self.actions, index, new)) for new in plainer if new != action)

    def _without_layer(self, index):
        def renumbered(action):
            parts = action.target.split(".")
            if parts[0] == "blocks":
                parts[1] = str(max(int(parts[1]) - (int(parts[1]) >= index), 0))
            return replace(action, place=max(action.place - (action.place >= index), 0), target=".".join(parts))

        actions = tuple(map(renumbered, self.actions))
        return replace(self, layers=_spliced(self.layers, index), actions=actions)._with_known_targets()

    def _with_known_targets(self):
        names = self.parameter_names()
        return replace(self, actions=tuple(action for action in self.actions if action.target in names))


def _changes(record):
    pairs = ((field, getattr(record, field.name)) for field in fields(record))
    return [(field.name, value) for field, value in pairs if value != field.default]


def _reset(record, words):
    names = [name for name, value in _changes(record) if name in words or value in words]
    return replace(record, **{name: getattr(type(record), name) for name in names})


def _spliced(items, index, *new):
    return (*items[:index], *new, *items[index + 1 :])
