"""User code that reads and writes the training state at chosen moments."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch

from tests.fuzz import routes

# No graph is alive at these moments.
QUIET_MOMENTS = [
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_validation_batch_end"),
    *("before_forward", "on_before_optimizer_step", "step_pre_hook", "step_post_hook"),
]
STEP_MOMENTS = ["after_forward", "on_before_zero_grad", "on_before_backward", "on_after_backward"]
# Autograd promises no order among the gradients of one block, so these hooks touch their own parameter alone.
PARAMETER_MOMENTS = ["weight_hook", "accumulated_hook"]
BLOCK_MOMENTS = [
    *("forward_pre_hook", "forward_hook", "layer_hook", "in_block", "between_blocks"),
    *("activation_hook", "backward_pre_hook", "backward_hook"),
]
# Routes that go through the tensor's owner, by verb and subject.
OWNER_ROUTES = {
    ("read", "weight"): ["state_dict"],
    ("read", "state"): ["state_dict"],
    ("read", "grad"): ["total_norm"],
    ("write", "weight"): ["load_state_dict"],
    ("write", "state"): ["assign", "drop", "load_state_dict"],
    ("write", "grad"): ["assign", "drop", "clip"],
    ("keep", "weight"): ["state_dict", "address"],
    ("keep", "state"): ["state_dict"],
    ("keep", "grad"): [],
}
# Exact in every dtype. A weight may be scaled dozens of times in a run.
_FACTORS = {"weight": 0.9375, "grad": 0.5, "state": 0.5}


@dataclass(frozen=True)
class Action:
    verb: str  # "read", "write", or "keep" an alias for the route "kept".
    subject: str  # "weight", "grad" or "state".
    route: str
    moment: str
    batches: range
    place: int  # The block whose hook or forward this runs in.
    target: str  # The parameter's name.
    by_attribute: bool = False  # Look the parameter up at that moment, instead of in a list made at the start.

    def __str__(self):
        where = f"{self.moment}[{self.place}]" if self.moment in BLOCK_MOMENTS else self.moment
        batches = f"{self.batches.start}:{self.batches.stop}:{self.batches.step}".removesuffix(":1")
        lookup = " (attribute)" * self.by_attribute
        return f"{self.verb} {self.subject} of {self.target}{lookup} by {self.route} at {where} in batches {batches}"


class UserCode:
    """Runs a scenario's actions on a module, and puts what they read in its `seen`."""

    def __init__(self, module, actions):
        self.module, self.actions, self.muted = module, actions, False
        self.params, self.kept, self.hooks, self.counts = {}, {}, {}, Counter()

    def start(self):
        self.params = dict(self.module.net.named_parameters(remove_duplicate=False))
        self.update_hooks()

    def at(self, moment, place=None, tensor=None):
        for action in self.actions:
            if action.moment == moment and place in (None, action.place) and self.module.batches in action.batches:
                if tensor is None:
                    self.run(action)
                else:
                    tensor.register_hook(partial(self.run, action))

    def update_hooks(self):
        """Hooks are there only from their first batch to their last, so that a run changes what it may skip."""
        for action in self.actions:
            wanted = action.batches.start <= self.module.batches < action.batches.stop
            if wanted and self.hooks.get(action) is None:
                self.hooks[action] = self._register(action)
            elif not wanted and (hook := self.hooks.pop(action, None)):
                hook.remove()

    def _register(self, action):
        block, param = self.module.net.blocks[action.place], self.params[action.target]
        registrars = {
            "forward_pre_hook": block.register_forward_pre_hook,
            "forward_hook": block.register_forward_hook,
            "layer_hook": block.up.register_forward_hook,
            "backward_pre_hook": block.register_full_backward_pre_hook,
            "backward_hook": block.register_full_backward_hook,
        }
        if action.moment in PARAMETER_MOMENTS and param.requires_grad:
            registrars["weight_hook"] = param.register_hook
            registrars["accumulated_hook"] = param.register_post_accumulate_grad_hook
        for optimizer in self.module.own_optimizers[:1]:
            registrars["step_pre_hook"] = optimizer.register_step_pre_hook
            registrars["step_post_hook"] = optimizer.register_step_post_hook
        return registrars[action.moment](partial(self.run, action)) if action.moment in registrars else None

    def run(self, action, *_):
        if self.muted or self.module.batches not in action.batches:
            return
        with torch.no_grad():
            if action.route == "kept":
                self._use_kept(action)
            elif (tensor := self._find(action)) is not None:
                getattr(self, f"_{action.verb}")(action, tensor)
            elif action.verb == "read":
                self._record(action, action.subject, None)

    def _record(self, action, subject, value):
        self.counts[action] += 1
        label = f"batch {self.module.batches}, look {self.counts[action]} of `{action}`"
        self.module.see(label, subject, value)

    def _param(self, action):
        return attrgetter(action.target)(self.module.net) if action.by_attribute else self.params[action.target]

    def _state(self, action):
        """Return the optimizer that has state for the target, and the key of one array in that state."""
        param = self.params[action.target]
        for optimizer in self.module.own_optimizers:
            for key, value in sorted(optimizer.state.get(param, {}).items()):
                if isinstance(value, torch.Tensor) and value.dim():
                    return optimizer, key
        return None, None

    def _find(self, action):
        if action.subject != "state":
            return self._param(action) if action.subject == "weight" else self._param(action).grad
        optimizer, key = self._state(action)
        return optimizer and optimizer.state[self.params[action.target]][key]

    def _from_state_dict(self, action):
        if action.subject == "weight":
            return self.module.net.state_dict()[action.target]
        optimizer, key = self._state(action)
        saved = optimizer.state_dict()
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for param, number in zip(group["params"], numbered["params"], strict=True):
                if param is self.params[action.target] and number in saved["state"]:
                    return saved["state"][number][key]
        raise AssertionError(f"The optimizer's state_dict lacks {action.target}.")

    def _read(self, action, tensor):
        if action.route == "state_dict":
            value = self._from_state_dict(action)
        elif action.route == "total_norm":
            grads = [param.grad for param in self.module.parameters()]
            value = torch.nn.utils.get_total_norm([grad for grad in grads if grad is not None])
        else:
            value = routes.READS[action.route](tensor)
        self._record(action, action.subject, value)

    def _keep(self, action, tensor):
        if action.route == "address":
            self.kept[action] = routes.keep_address(tensor)
        else:
            from_owner = action.route == "state_dict"
            alias = self._from_state_dict(action) if from_owner else routes.ALIASES[action.route](tensor)
            self.kept[action] = lambda: alias

    def _use_kept(self, action):
        for keeper in self.actions:
            if keeper in self.kept and (keeper.subject, keeper.target) == (action.subject, action.target):
                if action.verb == "read":
                    self._record(action, action.subject, self.kept[keeper]())
                else:
                    self.kept[keeper]().data.mul_(_FACTORS[action.subject])

    def _write(self, action, tensor):
        factor, param = _FACTORS[action.subject], self.params[action.target]
        match action.subject, action.route:
            case "weight", "load_state_dict":
                self.module.net.load_state_dict({action.target: tensor * factor}, strict=False)
            case "grad", "assign":
                self._param(action).grad = tensor * factor
            case "grad", "drop":
                self._param(action).grad = None
            case "grad", "clip":
                torch.nn.utils.clip_grad_norm_(self.module.parameters(), 0.5)
            case "state", "assign":
                optimizer, key = self._state(action)
                optimizer.state[param][key] = tensor * factor
            case "state", "drop":
                del self._state(action)[0].state[param]
            case "state", "load_state_dict":
                optimizer, _ = self._state(action)
                optimizer.load_state_dict(optimizer.state_dict())
            case _:
                routes.WRITES[action.route](tensor, factor)
