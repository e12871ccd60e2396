# One model over two GPUs, in float16 with a loss scaler. What they have no room for goes to RAM.
model:
  class_path: language.LanguageModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
trainer:
  accelerator: gpu
  devices: 2
  max_steps: 40
  strategy:
    class_path: lightning_offload.OffloadStrategy
    init_args:
      device_map: balanced
      max_memory:
        0: 1GiB
        1: 1GiB
        cpu: 8GiB
  plugins:
    - class_path: lightning_offload.OffloadPrecision
      init_args:
        precision: 16-mixed
        scaler:
          class_path: lightning_offload.DynamicGradScaler
          init_args:
            initial_scale: 4096
            min_scale: 1
