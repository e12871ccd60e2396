# Adapters train over frozen weights that wait on disk. Checkpoints hold the adapters alone.
model:
  class_path: lora.LoraModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
    rank: 8
trainer:
  devices: 1
  max_steps: 40
  strategy:
    class_path: lightning_offload.OffloadStrategy
    init_args:
      device_map:
        "": disk
