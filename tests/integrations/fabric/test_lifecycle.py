"""Building, saving, loading, ending, and bad input."""

import logging
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

from lightning_offload import BudgetError, FabricOffloadStrategy, OffloadCallback, OffloadPrecision
from lightning_offload.storage.host import home_of
from tests import parity
from tests.integrations.fabric.support import check, fabric_for, set_up, snapshot, train
from tests.models import ADAMW, WIDTH, stack

ON_DISK = parity.Placement.named("disk")


def test_init_module_builds_in_the_plugins_dtype_and_what_is_set_up_inside_waits():
    def loop(fabric):
        with fabric.init_module():
            model, optimizer = set_up(fabric)
        assert {param.dtype for param in model.parameters()} == {torch.float64}
        fabric.backward(model(torch.ones(1, WIDTH)).sum())
        optimizer.step()
        return model.state_dict()

    check(loop, ON_DISK, precision="64-true")


def test_init_module_makes_nothing_on_a_device_and_to_device_still_moves_other_modules():
    with fabric_for(parity.Placement.named("device")) as fabric:
        with fabric.init_module(empty_init=True):
            model = stack()
        model = fabric.to_device(fabric.setup(model))
        assert model.module[0].up.weight.is_cpu and parity.device_peak(0) < 8 << 20
        assert fabric.to_device(nn.Linear(1, 1)).weight.device == fabric.device


@pytest.mark.parametrize("writer", [False, True])
def test_a_checkpoint_resumes_under_the_other_strategy(placement, writer):
    with fabric_for(placement, writer) as fabric:
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer)
        fabric.save("last.ckpt", {"model": model, "optimizer": optimizer, "step": 6, "other": 1})
        expected = snapshot(train(fabric, model, optimizer))
    with fabric_for(placement, not writer) as fabric:
        model, optimizer = set_up(fabric)
        state = {"model": model, "optimizer": optimizer, "step": 0}
        assert fabric.load("last.ckpt", state) == {"other": 1} and state["step"] == 6
        parity.assert_close(snapshot(train(fabric, model, optimizer)), expected)


@pytest.mark.parametrize("before_setup", [False, True])
def test_load_raw_and_a_filter(placement, before_setup):
    torch.save(stack().state_dict(), "weights.pt")

    def loop(fabric):
        model = stack() if before_setup else fabric.setup(stack())
        fabric.load_raw("weights.pt", model)
        model = fabric.setup(model) if before_setup else model
        train(fabric, model, fabric.setup_optimizers(ADAMW(model.parameters())))
        fabric.save("part.ckpt", {"model": model}, filter={"model": lambda name, _: "up" in name})
        return torch.load("part.ckpt")

    check(loop, placement)


def test_a_torn_model_is_never_saved():
    with fabric_for(ON_DISK) as fabric, pytest.MonkeyPatch.context() as patch:
        model, _ = set_up(fabric)
        patch.setattr(type(fabric.strategy.engine), "failure", OSError("a write failed"))
        with pytest.raises(OSError, match="a write failed"):
            fabric.save("last.ckpt", {"model": model})
    assert not Path("last.ckpt").exists()


def test_teardown_leaves_an_ordinary_model_on_the_cpu(placement):
    with fabric_for(placement) as fabric:
        model, optimizer = set_up(fabric)
        trained = snapshot(train(fabric, model, optimizer))
    assert all(type(param) is nn.Parameter and param.is_cpu for param in model.parameters())
    parity.assert_close(model.state_dict(), trained["weights"], 0)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()


def test_names_apply_to_each_model_that_has_them():
    options = {
        "device_map": {"first": "disk", "both": "disk", "second": "disk", "": "cpu"},
        "no_split_module_classes": ["Bilinear"],
    }
    with fabric_for(parity.Placement(False, options)) as fabric:
        models = [
            fabric.setup(nn.ModuleDict({name: nn.Linear(64, 64), "both": nn.Linear(64, 64), "rest": rest}))
            for name, rest in (("first", nn.Linear(64, 64)), ("second", nn.Bilinear(8, 8, 64)))
        ]
        for model in models:
            assert [home_of(each.weight.data) for each in model.module.values()] == ["disk", "disk", "cpu"]


@pytest.mark.parametrize("options", [{"device_map": {"0.upp": "disk"}}, {"no_split_module_classes": ["Residuel"]}])
def test_a_name_that_no_model_has_is_an_error_at_the_first_forward(options):
    with fabric_for(parity.Placement(False, options)) as fabric, pytest.raises(ValueError, match="Did you mean"):
        train(fabric, *set_up(fabric))


def test_a_budget_that_is_too_small_is_an_error_at_setup():
    with fabric_for(parity.Placement(False, {"max_memory": {"cpu": "10MiB"}})) as fabric, pytest.raises(BudgetError):
        set_up(fabric)


def test_the_plan_is_told_once_for_all_models(caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"), fabric_for(ON_DISK) as fabric:
        logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
        logger.addHandler(caplog.handler)
        try:
            teacher = fabric.setup(stack())
            train(fabric, *set_up(fabric), count=8)
        finally:
            logger.removeHandler(caplog.handler)
    first, second = dict.fromkeys(caplog.messages)
    assert first.startswith("Offloading plan") and second.endswith("s a step.") and teacher


@pytest.mark.parametrize("together", [True, False])
def test_the_callback_refuses_and_names_the_strategy(together):
    fabric = L.Fabric(accelerator="cpu", callbacks=[OffloadCallback()])
    with pytest.raises(TypeError, match="FabricOffloadStrategy"):
        if together:
            set_up(fabric)
        else:
            fabric.setup_optimizers(ADAMW(fabric.setup_module(stack()).parameters())).step()


def test_the_trainers_plugin_is_refused():
    with pytest.raises(TypeError, match="OffloadPrecision is a plugin for the Trainer"):
        L.Fabric(accelerator="cpu", strategy=FabricOffloadStrategy(), plugins=OffloadPrecision("bf16-mixed"))


def test_the_run_of_a_fabric_that_is_gone_is_ended_by_the_next():
    first = L.Fabric(accelerator="cpu", strategy="offload")
    model = set_up(first)[0].module
    del first
    with fabric_for(ON_DISK) as fabric:
        train(fabric, *fabric.setup(model, ADAMW(model.parameters())))


UNDER_A_BUDGET = """
import lightning as L, psutil, torch
from lightning_offload import FabricOffloadStrategy
from tests.models import stack

torch.optim.AdamW([torch.ones(1)])
budget = psutil.Process().memory_info().rss + (200 << 20)
fabric = L.Fabric(accelerator="cpu", strategy=FabricOffloadStrategy(max_memory={"cpu": budget}))
with fabric.init_module():
    model = stack(40, 512)  # 160 MiB of weights
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-4, 0.9))
state = {"model": model, "optimizer": optimizer}
for step in range(4):
    fabric.backward(model(torch.ones(4, 512)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step == 2:
        fabric.save("last.ckpt", state)
        fabric.load("last.ckpt", state)
print(next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if "VmHWM" in line), budget)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux evicts pages")
def test_the_budget_holds_from_building_to_resuming_and_the_process_ends_in_mid_update(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    done = subprocess.run([sys.executable, "-c", UNDER_A_BUDGET], capture_output=True, text=True)
    Path("last.ckpt").unlink(missing_ok=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    peak, budget = map(int, done.stdout.split())
    assert peak <= budget
