"""Offload with a callback, under the Trainer's stock single-device strategy."""

import lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_offload import OffloadCallback, OffloadMonitor

if __name__ == "__main__":
    # A model this small would stay in memory, so the map sends it to disk. For a large one, give max_memory instead.
    callbacks = [OffloadCallback(device_map={"": "disk"}), OffloadMonitor()]
    L.Trainer(callbacks=callbacks, devices=1, max_steps=20, log_every_n_steps=10).fit(BoringModel())
