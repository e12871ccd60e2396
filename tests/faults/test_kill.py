"""SIGKILL at random moments. OFFLOAD_TEST_KILLS=50 gives the long run."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests import parity
from tests.faults import children, workload

KILLS = int(os.environ.get("OFFLOAD_TEST_KILLS", "3"))
LAST = Path("checkpoints/last.ckpt")


class Doomed(ModelCheckpoint):
    """Times its first step and save, and dies at a share of that time into the next step or save."""

    def __init__(self, phase, share):
        super().__init__(LAST.parent, LAST.stem, every_n_train_steps=1, enable_version_counter=False)
        self.phase, self.share, self.began, self.took = phase, share, None, None
        self.timer = None

    def begin(self, phase):
        if phase == self.phase:
            if self.timer:
                self.timer.join()
            self.began = time.monotonic()
            if self.took:
                self.timer = threading.Timer(self.share * self.took, os.kill, (os.getpid(), signal.SIGKILL))
                self.timer.start()

    def end(self, phase):
        if phase == self.phase:
            self.took = time.monotonic() - self.began

    def on_train_batch_start(self, *args):
        self.begin("step")

    def _save_checkpoint(self, trainer, path):
        self.end("step")
        Path("saving").touch()
        self.begin("save")
        super()._save_checkpoint(trainer, path)
        self.end("save")
        Path("saving").unlink()
        Path(f"saved-{trainer.global_step}").touch()


def _train_until_killed(phase, share):
    trainer = workload.offloaded(max_steps=10_000, callbacks=[Doomed(phase, share)], enable_checkpointing=True)
    trainer.fit(workload.Large(), ckpt_path=LAST if LAST.exists() else None)


def test_a_killed_run_resumes_as_if_nothing_had_happened():
    draw, during_save = random.Random(0), 0
    for kill in range(KILLS):
        with children.started(_train_until_killed, ("save", "step")[kill % 2], 0.8 * draw.random()) as process:
            assert children.exit_code(process) == -signal.SIGKILL
        during_save += Path("saving").exists()
        finished = max(int(path.name.removeprefix("saved-")) for path in Path().glob("saved-*"))
        assert torch.load(LAST)["global_step"] in (finished, finished + 1)
        # A whole file has a temporary name for an instant, and the next save removes it.
        assert set(os.listdir(LAST.parent)) <= {LAST.name, f".{LAST.name}.partial"}
        assert not os.listdir(workload.FOLDER)
    print(f"{KILLS} kills, {during_save} during a save, {finished} steps")

    states = []
    for checkpoint in (LAST, None):
        trainer, module = workload.offloaded(max_steps=finished + 3), workload.Large()
        trainer.fit(module, ckpt_path=checkpoint)
        states.append(workload.state(trainer, module))
    parity.assert_close(*states, tolerance=0)
