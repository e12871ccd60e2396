"""Lion, Lamb and Muon by themselves. test_configs.py compares those that DeepSpeed runs on the CPU with its own."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from lightning_offload import OffloadStrategy
from lightning_offload.integrations.deepspeed.algorithms import Lamb, Lion, Muon
from tests.integrations.deepspeed.config_runs import Shaped, muon, optimizer
from tests.integrations.deepspeed.support import Net, fit, loader, two_groups


def after(make, weights, *grads):
    param = nn.Parameter(torch.tensor(weights, dtype=torch.float64))
    stepper = make([param])
    for grad in grads:
        param.grad = torch.tensor(grad, dtype=torch.float64)
        stepper.step()
    return param.detach().flatten().tolist()


def test_lion_leaves_a_weight_without_gradient_or_momentum_alone():
    assert after(partial(Lion, lr=0.5), [1, 1, 1], [3, 0, -0.1]) == [0.5, 1, 1.5]


# With these betas the first moments are (1, -1) and (4, 4), so the update is (0.5, -0.5), of length 0.5 ** 0.5.
@pytest.mark.parametrize(
    ("weights", "options", "change"),
    [
        ([5, 5], {}, [5, -5]),
        ([1, 1], {"max_coeff": 0.3}, [0.15, -0.15]),
        ([1e-4, 1e-4], {}, [0.005, -0.005]),
        ([0, 0], {}, [0.5, -0.5]),
        ([1, 1], {"bias_correction": True}, [2, -2]),
        ([5, 0], {"weight_decay": 0.1, "max_coeff": 1}, [1, -0.5]),
        ([0, 0], {"eps": 2}, [0.25, -0.25]),
        ([0, 0], {"eps": 21, "eps_inside_sqrt": True}, [0.2, -0.2]),
    ],
)
def test_the_first_step_of_lamb(weights, options, change):
    make = partial(Lamb, **{"lr": 1, "betas": (0.75, 0.75), "eps": 0, "bias_correction": False} | options)
    assert after(make, weights, [4, -4]) == pytest.approx([old - by for old, by in zip(weights, change, strict=True)])


def test_lamb_with_a_fixed_ratio_is_adam():
    run = [1.0, -2.0], [0.3, -1.0], [0.5, 2.0], [-4.0, 0.1]
    lamb = after(partial(Lamb, lr=0.1, eps=0, min_coeff=1, max_coeff=1), *run)
    assert lamb == pytest.approx(after(partial(torch.optim.Adam, lr=0.1, eps=0), *run))


def test_muon_counts_a_missing_gradient_as_zeros():
    def make(params):
        return Muon([{"params": params, "use_muon": True}])

    param = nn.Parameter(torch.eye(2, dtype=torch.float64))
    stepper = make([param])
    for param.grad in (torch.eye(2, dtype=torch.float64), None):
        stepper.step()
    eye = [[1, 0], [0, 1]]
    assert param.flatten().tolist() == after(make, eye, eye, [[0, 0], [0, 0]]) != after(make, eye, eye)


@pytest.mark.parametrize(
    "config",
    [optimizer("Lion"), optimizer("Lamb", lr=0.01), muon() | {"zero_optimization": {"stage": 1}}],
    ids=["lion", "lamb", "muon"],
)
def test_on_disk_and_across_a_resume_they_train_as_in_ram(tmp_path, config):
    def run(home, **options):
        return fit(tmp_path, OffloadStrategy({"": home}, deepspeed_config=config), Shaped(), **options)

    first, whole = run("disk"), run("cpu", max_epochs=2)
    first.trainer.save_checkpoint("half.ckpt")
    resumed = run("disk", max_epochs=2, ckpt_path="half.ckpt")
    assert first.losses + resumed.losses == pytest.approx(whole.losses, rel=1e-5)
    assert sum(resumed.losses) < sum(first.losses) and first.trainer.strategy.engine.meter.disk_read > 0


def test_muon_under_zero_still_clips_in_a_second_fit(tmp_path):
    config = muon() | {"zero_optimization": {"stage": 1}}
    trainer = fit(tmp_path, OffloadStrategy(deepspeed_config=config), gradient_clip_val=0.25).trainer
    trainer.fit_loop.max_epochs = 2
    trainer.fit(Net(), loader())
    assert trainer.optimizers[0].defaults["max_update_norm"] == 0.25


def test_the_modules_scheduler_and_auto_values_follow_each_group_into_muons_halves(tmp_path):
    def scheduled(module):
        biases, weights = (group["params"] for group in reversed(two_groups(module).param_groups))
        own = torch.optim.SGD([{"params": weights[:2] + biases[:1]}, {"params": biases[1:], "lr": 0.4}], lr=0.1)
        scheduler = lr_scheduler.LambdaLR(own, [lambda step: 0.5**step, lambda step: 1 + step])
        return [own], [{"scheduler": scheduler, "interval": "step"}]

    module = fit(tmp_path, OffloadStrategy(deepspeed_config=muon(lr="auto", muon_lr=0.02)), Net(scheduled))
    torch.testing.assert_close(module.rates[:2], [[0.02, 0.1, 0.4], [0.01, 0.05, 0.8]])
