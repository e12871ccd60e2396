"""On two ranks, user code in and around backward sees the `.grad` that DistributedDataParallel shows it."""

import traceback

import pytest
import torch
from torch import nn

from lightning_offload.planning import tuning
from tests import parity
from tests.compatibility.support import snapshot
from tests.compatibility.test_gradients_in_backward import ClipsInBackward
from tests.distributed import ranks
from tests.models import Regressor

PLACES = [where for where in ranks.MAPS if parity.DEVICE_COUNT > 1 or not where.startswith("device")]


class ReadsInBackward(Regressor):
    def backward(self, loss):
        loss.backward()
        self.seen.append([snapshot(param.grad) for param in self.parameters()])


class ReplacesInBackward(Regressor):
    def backward(self, loss):
        loss.backward()
        for param in self.net[1].parameters():
            param.grad = param.grad.clamp(-0.01, 0.01)


class ReadsInAHook(Regressor):
    """The hook comes before the reduction, so it sees this rank's own gradient."""

    def __init__(self):
        super().__init__()
        for block in self.net[:2]:
            block.up.weight.register_post_accumulate_grad_hook(lambda param: self.seen.append(snapshot(param.grad)))


class ReadsOthersInHooks(Regressor):
    def __init__(self):
        super().__init__()
        self.net[1].register_full_backward_hook(self.look)
        self.net[0].up.weight.register_hook(self.look)

    def look(self, *_):
        self.seen.append([snapshot(param.grad) for param in self.net[2].parameters()])


class ReadsInAnActivationsHook(Regressor):
    """From the third batch on, when the earlier ones have let reductions overlap."""

    def forward(self, x):
        x = self.net[0](x)
        return self.net[1:](self.watched(x) if self.trainer.fit_loop.total_batch_idx > 2 else x)

    def watched(self, x):
        x.register_hook(self.look)
        return x

    def look(self, *_):
        self.seen.append([snapshot(param.grad) for param in self.net[2].parameters()])


class ReadsInANodesHook(ReadsInAnActivationsHook):
    def watched(self, x):
        x.grad_fn.register_prehook(self.look)
        return x


class ReadsInAFunction(ReadsInAnActivationsHook):
    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(context, x, look):
            context.look = look
            return x.clone()

        @staticmethod
        def backward(context, grad):
            context.look()
            return grad, None

    def watched(self, x):
        return self.Looking.apply(x, self.look)


class ClipsInAHook(Regressor):
    def __init__(self):
        super().__init__()
        self.net[1].up.weight.register_post_accumulate_grad_hook(self.clip)

    def clip(self, param):
        nn.utils.clip_grad_norm_(param, 0.01)


class Manual(ClipsInBackward):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


MODULES = [ClipsInBackward, ReadsInBackward, ReplacesInBackward, ReadsInAHook, ReadsOthersInHooks, ClipsInAHook]
MODULES += [ReadsInAnActivationsHook, ReadsInANodesHook, ReadsInAFunction]
CASES = {f"{make.__name__}-{count}": (make, count) for make in MODULES for count in (1, 2)} | {"Manual": (Manual, 1)}


def _train_all(rank):
    tuning.REDUCE_BATCH = 2000  # So that batches could leave before backward ends.
    for case, (make, accumulate) in CASES.items():
        for where in ["stock", *PLACES]:
            torch.manual_seed(0)
            module, trainer = make(), ranks.trainer(where, accumulate_grad_batches=accumulate, limit_val_batches=0)
            try:
                trainer.fit(module)
                result = torch.utils._pytree.tree_map_only(torch.Tensor, snapshot, parity.outcome(trainer, module))
            except Exception:
                result = traceback.format_exc()
            torch.save(result, f"{case}-{where}-{rank}.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with ranks.inside(folder):
        assert ranks.launch(2, _train_all) == [0, 0]
    return folder


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("case", CASES)
def test_equals_ddp(results, case, where):
    for rank in range(2):
        actual, expected = (torch.load(results / f"{case}-{each}-{rank}.pt") for each in (where, "stock"))
        for result in (actual, expected):
            assert not isinstance(result, str), result
        parity.assert_close(actual, expected)
