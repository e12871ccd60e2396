"""The ranks of a node share their state, and nothing that one of them does shows on another. One launch runs all."""

import traceback
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_offload.distributed import node
from lightning_offload.storage import mapped, peers
from lightning_offload.storage.region import region_at
from tests import parity
from tests.compatibility.support import snapshot
from tests.distributed import ranks
from tests.models import Regressor, loader, stack

PLACES = ["disk", "device"] if parity.DEVICE_COUNT > 1 else ["disk"]


def _range_of(tensor):
    with torch._C.DisableTorchFunction():
        region = region_at(torch._C.TensorBase.data_ptr(tensor))
    return region and region.file and [*region.file.identity, region.offset]


class Watched(Regressor):
    """Notes where the weights of each block lie just after the last step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.matrices = [block.up.weight for block in self.net[:3]]

    def on_train_batch_end(self, *_):
        self.ranges = [_range_of(each) for each in self.matrices]
        with torch.no_grad():
            self.edit()

    def edit(self):
        pass


class ClipsWeights(Watched):
    def edit(self):
        self.net[0].up.weight.clamp_(-0.1, 0.1).mul_(0.9)
        for param in self.net[1].parameters():
            param.data.mul_(0.9)


class EditsOnOneRank(Watched):
    def edit(self):
        if (self.global_rank, self.global_step) == (1, 2):
            self.net[0].up.weight.data[0].add_(0.1)
        if (self.global_rank, self.global_step) == (0, 3):
            self.optimizers().state[self.net[1].up.weight]["exp_avg"].mul_(2)


class WritesThroughAnOldAlias(Watched):
    def edit(self):
        if self.global_step == 1:
            self.alias = self.net[1].up.weight.detach().numpy()
        if self.global_rank == 0:
            self.alias[0] *= 0.5
        mapped.evict_all()
        mapped.evict_all(from_owner=False)


class DividesGradients(Watched):
    def on_before_optimizer_step(self, optimizer):
        for param in self.parameters():
            param.grad.div_(2)


class EditsAGradientOnOneRank(Watched):
    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 1:
            self.net[0].up.weight.grad.data.mul_(2)


class ReadsOnOneRank(Watched):
    """Meanwhile the other rank waits in a collective, so a read must need nothing of its training thread."""

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 0:
            self.seen.append([snapshot(param.grad) for param in self.parameters()])
        dist.barrier()

    def edit(self):
        if self.global_rank == 0:
            self.seen.append([snapshot(each) for each in self.state_dict().values()])
            self.seen.append([snapshot(state["exp_avg"]) for state in self.optimizers().state.values()])
        dist.barrier()


class HasItsOwnRate(Watched):
    def edit(self):
        self.optimizers().param_groups[0]["lr"] *= 0.5 if (self.global_rank, self.global_step) == (1, 3) else 1


class StepsAlone(Watched):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        if self.global_rank == 0 or (self.current_epoch, index) != (1, 1):
            optimizer.step()
        dist.barrier()


class Unknown(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def _partly_frozen():
    net = stack()
    net[1].requires_grad_(False)
    return net


def _with(optimizer, **options):
    return lambda: Watched(optimizer=partial(optimizer, lr=1e-2, **options))


# Each has a module, the Trainer's flags, and for each block whether its weights are shared in the end.
ALL, NONE = [True] * 3, [False] * 3
CASES = {
    "plain": (Watched, {"gradient_clip_val": 0.1}, ALL),
    "accumulation": (Watched, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, ALL),
    "frozen": (partial(Watched, _partly_frozen), {}, ALL),
    "workers": (partial(Watched, data=partial(loader, num_workers=1, multiprocessing_context="fork")), {}, ALL),
    "sgd": (_with(torch.optim.SGD), {}, ALL),
    "momentum": (_with(torch.optim.SGD, momentum=0.9), {}, ALL),
    "counters": (_with(torch.optim.NAdam, eps=1e-3), {}, ALL),
    "state_from_the_start": (_with(torch.optim.Adagrad, initial_accumulator_value=0.1), {}, ALL),
    "unknown_optimizer": (partial(Watched, _partly_frozen, partial(Unknown, lr=0.1)), {}, [False, True, False]),
    "clips_weights": (ClipsWeights, {}, ALL),
    "edits_on_one_rank": (EditsOnOneRank, {}, [False, False, True]),
    "old_alias": (WritesThroughAnOldAlias, {}, [True, False, True]),
    "divides_gradients": (DividesGradients, {"gradient_clip_val": 0.1}, ALL),
    "edits_a_gradient_on_one_rank": (EditsAGradientOnOneRank, {}, [False, True, True]),
    "reads_on_one_rank": (ReadsOnOneRank, {"gradient_clip_val": 0.1}, ALL),
    "own_rate": (HasItsOwnRate, {}, NONE),
    "steps_alone": (StepsAlone, {}, NONE),
}


def _train(case, where):
    torch.manual_seed(0)
    make, flags, _ = CASES[case]
    module, trainer = make(), ranks.trainer(where, limit_val_batches=0, **flags)
    with mock.patch.object(node, "PATIENCE", 3 if case == "steps_alone" else 300):
        trainer.fit(module)
    if case == "unknown_optimizer" and where != "stock":
        assert "own copy of the weights and state of Unknown" in str(trainer.strategy.plan)
    if case == "plain":  # The next run finds the model in shared pages, and an alias must stay as it is.
        module.seen.append(module.net[2].up.weight.data.cpu())
        module.net[2].up.weight.data = module.net[2].up.weight.data.clone()
        (trainer := ranks.trainer(where, limit_val_batches=0)).fit(module)
    outcome = torch.utils._pytree.tree_map_only(torch.Tensor, snapshot, parity.outcome(trainer, module))
    return outcome, module.ranges


def _train_all(rank):
    for case in CASES:
        for where in ("stock", *PLACES):
            try:
                result = _train(case, where)
            except Exception:
                result = traceback.format_exc()
            torch.save(result, f"{case}-{where}-{rank}.pt")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    with ranks.inside(folder := tmp_path_factory.mktemp("ranks")):
        ranks.launch(2, _train_all)

    def load(case, where, rank):
        if isinstance(loaded := torch.load(folder / f"{case}-{where}-{rank}.pt"), str):
            pytest.fail(loaded, pytrace=False)
        return loaded

    return load


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("case", CASES)
def test_equals_ddp_and_shares_what_is_equal(result, case, where):
    for rank in range(2):
        parity.assert_close(result(case, where, rank)[0], result(case, "stock", rank)[0])
    first, second = (result(case, where, rank)[1] for rank in range(2))
    assert [ours is not None and ours == theirs for ours, theirs in zip(first, second, strict=True)] == CASES[case][2]


def _without_sharing(rank):
    outcomes = []
    for where in ("stock", "disk"):
        torch.manual_seed(0)
        module, trainer = Watched(), ranks.trainer(where, max_epochs=1)
        with mock.patch.object(peers, "writes_show", lambda: rank == 0):
            trainer.fit(module)
        outcomes.append(parity.outcome(trainer, module))
    parity.assert_close(*outcomes)
    assert not trainer.strategy.engine.meter.shortcuts["joint_update"]
    assert "can't share memory" in str(trainer.strategy.plan)


def test_ranks_keep_their_own_copies_where_one_cannot_share():
    assert ranks.launch(2, _without_sharing) == [0, 0]
