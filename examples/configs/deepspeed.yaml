# A DeepSpeed config, followed without DeepSpeed. deepspeed_config also takes the path of a JSON file.
model:
  class_path: language.LanguageModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
trainer:
  devices: 1
  max_steps: 40
  strategy:
    class_path: lightning_offload.OffloadStrategy
    init_args:
      deepspeed_config:
        gradient_clipping: 1.0
        zero_optimization:
          stage: 3
          offload_param: {device: nvme, nvme_path: offload}
          offload_optimizer: {device: nvme, nvme_path: offload}
