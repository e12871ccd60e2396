# Offloading under the stock single-device strategy.
model:
  class_path: language.LanguageModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
trainer:
  devices: 1
  max_steps: 40
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_offload.OffloadCallback
      init_args:
        max_memory:
          cpu: 2GiB
    - class_path: lightning_offload.OffloadMonitor
