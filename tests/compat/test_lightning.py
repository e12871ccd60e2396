"""Each private name of Lightning does what the package takes it to do."""

import inspect
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import AsyncCheckpointIO, Precision, TorchCheckpointIO, TorchSyncBatchNorm
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy
from torch import nn

from lightning_offload.compat import lightning as compat
from tests.models import Regressor
from tests.parity import QUIET, Log


def fit(module=None, **flags):
    trainer = L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0, **QUIET, **flags})
    trainer.fit(module or Regressor())
    return trainer


@pytest.mark.parametrize(("enabled", "value"), [(True, 0), (False, 1), (None, 1)])
def test_empty_init(enabled, value):
    tensor = torch.zeros(1)
    with compat.empty_init(enabled):
        nn.init.constant_(tensor, 1)
    assert tensor == value


def test_reporting_device():
    module = Regressor()
    with compat.reporting_device(module, torch.device("meta")):
        assert module.device.type == "meta" and all(param.is_cpu for param in module.parameters())
    assert module.device.type == "cpu"


def test_setup_model_is_the_hook_that_setup_calls():
    seen = []

    class Noting(SingleDeviceStrategy):
        def _setup_model(self, model):
            seen.append(model)
            return super()._setup_model(model)

    module = Regressor()
    assert compat.setup_model(fit(module, strategy=Noting()).strategy, module) is module
    assert seen == [module, module]


@pytest.mark.parametrize("wanted", [False, True])
def test_layer_sync(wanted):
    trainer = L.Trainer(accelerator="cpu", strategy="ddp", sync_batchnorm=wanted, **QUIET)
    assert isinstance(compat.layer_sync(trainer.strategy), TorchSyncBatchNorm) == wanted


def test_is_accumulating_knows_the_short_last_window():
    seen = []
    note = LambdaCallback(on_after_backward=lambda trainer, _: seen.append(compat.is_accumulating(trainer)))
    fit(callbacks=[note], accumulate_grad_batches=4)
    assert seen == [True, True, True, False, True, False]


def test_before_optimizer_step_calls_the_hooks_and_then_clips():
    norms = []

    def note(trainer, module, *_):
        norms.append(float(nn.utils.get_total_norm([param.grad for param in module.parameters()])))

    class Plugin(Precision):
        def optimizer_step(self, optimizer, model, closure):
            closure()
            compat.before_optimizer_step(self, model, optimizer)
            note(None, model)

    callbacks = [LambdaCallback(on_before_optimizer_step=note)]
    fit(plugins=[Plugin()], callbacks=callbacks, gradient_clip_val=0.01, limit_train_batches=1)
    before, after = norms
    assert before > 0.1 and after == pytest.approx(0.01, rel=1e-4)


def test_is_placeholder():
    with pytest.warns(UserWarning, match="no optimizer"):
        assert compat.is_placeholder(fit(Regressor(optimizer=lambda params: None)).optimizers[0])
    assert not compat.is_placeholder(fit().optimizers[0])


def test_should_log_and_logged_step_agree_with_what_lightning_logs():
    steps = []

    def note(trainer, *_):
        if compat.should_log(trainer) and not compat.is_accumulating(trainer):
            steps.append(compat.logged_step(trainer))

    options = {"log_every_n_steps": 2, "accumulate_grad_batches": 2, "max_epochs": 2}
    trainer = fit(callbacks=[LambdaCallback(on_train_batch_end=note)], logger=Log(), **options)
    assert steps == [row["step"] for row in trainer.logger.rows] == [1, 3, 5]


def test_weights_only_is_what_the_stock_plugin_uses(tmp_path):
    torch.save({"path": tmp_path}, "object.ckpt")
    with nullcontext() if compat.WEIGHTS_ONLY is False else pytest.raises(pickle.UnpicklingError):
        TorchCheckpointIO().load_checkpoint("object.ckpt")
    assert compat.download_checkpoint("object.ckpt", weights_only=False) == {"path": tmp_path}


def test_whether_the_asynchronous_plugin_takes_snapshots():
    inner, tensor = mock.Mock(), torch.ones(1)
    plugin = AsyncCheckpointIO(inner)
    plugin.save_checkpoint({"tensor": tensor}, "unused")
    plugin.teardown()
    assert (inner.save_checkpoint.call_args.args[0]["tensor"] is not tensor) == compat.ASYNC_IO_TAKES_SNAPSHOTS


def test_use_subprocess_launcher():
    strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    compat.use_subprocess_launcher(strategy, 3, 2)
    stock = L.Trainer(accelerator="cpu", strategy="ddp", devices=3, num_nodes=2, **QUIET).strategy.launcher
    assert type(strategy.launcher) is type(stock)
    assert (strategy.launcher.num_processes, strategy.launcher.num_nodes) == (3, 2)


def test_fabric_gets_its_own_launcher_and_asks_the_control_of_backward_sync():
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=1)
    stock, control = fabric.strategy.launcher, mock.Mock(compat.BackwardSyncControl)
    compat.use_subprocess_launcher(fabric.strategy, 1, 1)
    compat.control_backward_sync(fabric.strategy, control)
    model = L.Fabric(accelerator="cpu").setup(nn.Linear(1, 1))
    fabric.no_backward_sync(model, True)
    control.no_backward_sync.assert_called_once_with(model.module, True)
    assert type(fabric.strategy.launcher) is type(stock) and fabric.strategy.launcher is not stock


def test_the_backward_check_is_the_only_hook_on_an_output():
    output = L.Fabric(accelerator="cpu").setup(nn.Linear(1, 1))(torch.ones(1))
    output.register_hook(print)
    assert list(map(compat.is_backward_check, output._backward_hooks.values())) == [True, False]


def test_optimizer_to_host():
    optimizer, value = torch.optim.SGD([param := torch.ones(1)]), mock.Mock(torch.Tensor)
    optimizer.state[param]["momentum_buffer"] = value
    compat.optimizer_to_host(optimizer)
    assert value.to.call_args.args == (torch.device("cpu"),)


def test_all_reduce_without_a_process_group():
    assert compat.all_reduce(torch.tensor(3.0)) == 3


GROUP = """
import atexit, os, torch, torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning_offload.compat import lightning as compat

os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
environment = LightningEnvironment()
environment.main_port
child = os.fork()
environment.set_world_size(2)
environment.set_global_rank(int(not child))
if child:
    atexit.register(lambda: print(dist.is_initialized(), os.waitpid(child, 0)[1]))
for _ in range(2):
    compat.init_process_group(environment, "gloo")
results = [float(compat.all_reduce(torch.tensor(1.0 + dist.get_rank()), None, op)) for op in ("mean", "sum", "max")]
if child:
    print(results)
"""


def test_a_process_group_is_joined_once_reduces_and_is_left_at_exit():
    done = subprocess.run([sys.executable, "-c", GROUP], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["[1.5, 3.0, 2.0]", "False 0"], done.stderr


@pytest.fixture
def deepspeed():
    """A stand-in, since importing DeepSpeed patches torch for the whole process."""
    with (
        mock.patch.dict(sys.modules, deepspeed=mock.MagicMock()),
        mock.patch("lightning.pytorch.strategies.deepspeed._DEEPSPEED_AVAILABLE", True),
        mock.patch.dict("os.environ"),
    ):
        yield sys.modules["deepspeed"]


@pytest.mark.needs("deepspeed")
def test_init_deepspeed_process_group(deepspeed):
    environment = LightningEnvironment()
    compat.init_deepspeed_process_group(
        DeepSpeedStrategy(config={}, cluster_environment=environment, process_group_backend="gloo")
    )
    ((args, options),) = deepspeed.init_distributed.call_args_list
    assert (args, options["distributed_port"]) == (("gloo",), environment.main_port)


@pytest.mark.needs("deepspeed")
def test_expire_deepspeed_config(deepspeed):
    strategy = DeepSpeedStrategy(config={})
    with mock.patch.object(strategy, "_format_config") as format_config:
        for expired, calls in ((False, 1), (False, 1), (True, 2)):
            if expired:
                compat.expire_deepspeed_config(strategy)
            with strategy.model_sharded_context():
                assert format_config.call_count == calls


@pytest.mark.needs("deepspeed")
def test_configure_deepspeed_checkpointing(deepspeed):
    strategy = DeepSpeedStrategy(config={"activation_checkpointing": {"cpu_checkpointing": True}})
    compat.configure_deepspeed_checkpointing(strategy)
    assert deepspeed.checkpointing.configure.call_args.kwargs["checkpoint_in_cpu"] is True


@pytest.mark.parametrize(
    ("base", "name", "arguments"),
    [
        (Strategy, "_configure_launcher", []),
        (Strategy, "_setup_model", ["model"]),
        (DeepSpeedStrategy, "_format_config", []),
        (DeepSpeedStrategy, "_initialize_deepspeed_train", ["model"]),
        (DeepSpeedStrategy, "_initialize_deepspeed_inference", ["model"]),
    ],
)
def test_the_protected_methods_that_our_strategies_override_exist(base, name, arguments):
    assert list(inspect.signature(getattr(base, name)).parameters) == ["self", *arguments]
