# Every weight trains. What the budget has no room for goes to disk.
model:
  class_path: language.LanguageModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
trainer:
  devices: 1
  max_steps: 40
  log_every_n_steps: 10
  gradient_clip_val: 1.0
  strategy:
    class_path: lightning_offload.OffloadStrategy
    init_args:
      max_memory:
        cpu: 2GiB
  callbacks:
    - class_path: lightning_offload.OffloadMonitor
