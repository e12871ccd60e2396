"""The other systems, each in a plain loop of its own so that Lightning costs it nothing."""

import copy
import os
import socket

import torch

from benchmarks import workloads


def infinity(params: str = "nvme", sub_group: int = 10_000_000, pipelined: bool = False) -> dict:
    """ZeRO-3 with the optimizer on disk, and the weights on disk or in RAM."""
    pipeline = {"pipeline_read": pipelined, "pipeline_write": pipelined}
    buffers = 16 if pipelined else 4
    on_disk = {"buffer_count": 16, "buffer_size": 8_400_000, "max_in_cpu": 0} if params == "nvme" else {}
    return {
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": False,
            "offload_optimizer": {"device": "nvme", "pin_memory": True, "buffer_count": buffers, **pipeline},
            "offload_param": {"device": params, "pin_memory": True, **on_disk},
            "reduce_bucket_size": 9_000_000,
            "sub_group_size": sub_group,
            "stage3_prefetch_bucket_size": 10_000_000,
            "stage3_max_live_parameters": 30_000_000,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 10_000,
        },
        "aio": {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 2, "overlap_events": True},
    }


def zero_2_offload() -> dict:
    """ZeRO-2, which keeps 16-bit weights on the GPU and the optimizer in RAM."""
    zero = {"stage": 2, "overlap_comm": True, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    return {"zero_optimization": zero | {"reduce_bucket_size": 10**8, "allgather_bucket_size": 10**8}}


def zero_3_offload(reflow: bool = False) -> dict:
    """ZeRO-3 with weights and optimizer in RAM, for a GPU."""
    home = {"device": "cpu", "pin_memory": True}
    zero = {"stage": 3, "overlap_comm": True, "offload_optimizer": home, "offload_param": home}
    sizes = {"reduce_bucket_size": 2 * 10**8, "stage3_prefetch_bucket_size": 2 * 10**8, "sub_group_size": 10**8}
    return {"zero_optimization": zero | sizes | ({"reflow": {}} if reflow else {})}


def _join_alone(job) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if job.ranks == 1:  # Several are started with these.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", DS_ACCELERATOR=job.device)


def _forget_the_peak(job) -> None:
    """A peer builds its model on the device, which is much faster there, and not part of any figure."""
    if job.device != "cpu":
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()


def run_deepspeed(job, folder, make_model, data, mark):
    _join_alone(job)
    import deepspeed

    config = copy.deepcopy(job.options) | {
        "train_micro_batch_size_per_gpu": job.batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": job.precision == "bf16-mixed"},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
    }
    folder.mkdir(exist_ok=True)
    zero = config["zero_optimization"]
    for key in zero.keys() & {"offload_optimizer", "offload_param"}:
        zero[key]["nvme_path"] = str(folder)
    deepspeed.init_distributed("gloo" if job.device == "cpu" else "nccl")
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config) if zero["stage"] == 3 else torch.device(job.device):
        model = make_model()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    _forget_the_peak(job)
    for batch in data:
        mark()
        loss = workloads.loss_of(engine, [tensor.to(job.device) for tensor in batch])
        engine.backward(loss)
        engine.step()
    return float(loss), sum(getattr(param, "ds_numel", param.numel()) for param in model.parameters())


def offload_with_fsdp(model, device: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    options = {
        "mesh": init_device_mesh(device, (1,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(pin_memory=device != "cpu"),
    }
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, **options)


def run_fsdp(job, folder, make_model, data, mark):
    _join_alone(job)
    torch.distributed.init_process_group("cuda:nccl,cpu:gloo" if job.device == "cuda" else "cpu:gloo")
    torch.manual_seed(0)
    with torch.device(job.device):
        model = make_model()
    offload_with_fsdp(model, job.device)
    _forget_the_peak(job)
    optimizer = workloads.make_optimizer(job, model.parameters(), fused=True)
    for batch in data:
        mark()
        loss = workloads.loss_of(model, [tensor.to(job.device) for tensor in batch])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return float(loss), sum(param.numel() for param in model.parameters())


def run_accelerate(job, folder, make_model, data, mark):
    model = make_model(device_map="auto", max_memory={"cpu": job.budget}, offload_folder=folder)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=job.precision == "bf16-mixed"):
        for batch in data:
            mark()
            loss = model(batch[0]).logits.float().square().mean()
    return float(loss), sum(param.numel() for param in model.parameters())


LOOPS = {"deepspeed": run_deepspeed, "fsdp": run_fsdp, "accelerate": run_accelerate}
