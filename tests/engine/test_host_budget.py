"""The RAM budget, by the kernel's own high-water mark in a fresh process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MIB = 1 << 20

# The state is 1 GiB and the weights alone 256 MiB, in a budget of 400 MiB above the interpreter's own needs.
SCRIPT = """
import json, re, sys, warnings
from functools import partial
from pathlib import Path
import lightning as L, safetensors.torch, torch
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from lightning_offload import OffloadCallback, OffloadStrategy
from tests.models import Regressor, loader, stack
from tests.parity import QUIET, engine_of

warnings.simplefilter("ignore")
case = sys.argv[1]
status = lambda name: 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
torch.optim.AdamW([torch.zeros(1)])  # Imports the compiler.
budget = status("VmRSS") + 400 * 2**20
big = partial(stack, 16, 1024, hidden=2048)


class Late(Regressor):
    def __init__(self, **options):
        data = partial(loader, batches=5, width=1024, size=256 if case == "activations" else 4)
        super().__init__(lambda: None, data=data, **options)

    def configure_model(self):
        if self.net is None and case == "frozen":
            with torch.device("meta"):
                self.net = big()
            self.net.load_state_dict(safetensors.torch.load_file("weights"), assign=True)
            self.net[1:].requires_grad_(False)
        elif self.net is None:
            self.net = big()


class Own(torch.optim.AdamW):
    def step(self, closure=None):  # With a step of its own, it is unknown.
        return super().step(closure)


def read_all(trainer, module, *_):
    sum(param.grad.norm() + param.norm() for param in module.parameters())


def trainer(**flags):
    callbacks = {"reader": [LambdaCallback(on_after_backward=read_all)], "averaging": [WeightAveraging()]}.get(case, [])
    if case == "callback":
        flags["callbacks"] = [OffloadCallback(max_memory={"cpu": budget})]
    else:
        flags |= {"strategy": OffloadStrategy(max_memory={"cpu": budget}), "callbacks": callbacks}
    return L.Trainer(accelerator="cpu", gradient_clip_val=1.0, **QUIET, **flags)


if case == "save_weights":
    safetensors.torch.save_file(big().state_dict(), "weights")
    sys.exit()
first = trainer(max_epochs=1)
module = Late(optimizer=Own) if case == "own_optimizer" else Late()
if case in ("init_module", "averaging"):
    with first.init_module():
        module.configure_model()
first.fit(module)
meter = engine_of(first).meter
if case in ("strategy", "callback", "frozen"):
    first.save_checkpoint("last.ckpt")
    del first, module  # They are garbage in reference cycles now.
    trainer(max_epochs=2, limit_train_batches=2).fit(Late(), ckpt_path="last.ckpt")
print(json.dumps({"peak": status("VmHWM"), "budget": budget, "read": meter.disk_read, "written": meter.disk_written}))
"""


def run(case):
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}", case]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "case", ["strategy", "callback", "init_module", "own_optimizer", "reader", "averaging", "activations", "frozen"]
)
def test_the_budget_holds_from_construction_to_resume(case):
    if case == "frozen":
        run("save_weights")
    result = json.loads(run(case))
    assert result["peak"] <= result["budget"] and result["read"] > 100 * MIB
    if case == "frozen":  # Five steps over one trainable block of 16 MiB, and none of the 240 MiB that is frozen.
        assert result["written"] <= (5 * 4 + 4) * 17 * MIB
    for checkpoint in Path().glob("*.ckpt"):
        checkpoint.unlink()
