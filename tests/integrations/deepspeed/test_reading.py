import copy
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_offload.integrations.deepspeed.bridge import ConfigBridge
from tests.integrations.deepspeed.support import ROOT

CONFIG = {
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "weight_decay": "auto"}},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "données"}},
}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("{\n", "{ // a comment\n").replace("true\n", "true,\n").encode(),
        TEXT.replace("0.001", '"1e-3"').replace("true", '"True"').replace('"auto"', '" Auto"').encode(),
        TEXT.replace('"nvme"', '"NVMe"').replace('"stage": 3', '"stage": 3.0, "offload_optimizer": null').encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "ds.json").write_bytes(data)
    bridge = ConfigBridge(tmp_path / "ds.json")
    assert bridge.config == ConfigBridge(CONFIG).config
    assert (bridge.offload_folder, bridge.homes) == ("données", ("disk", None))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "empty"),
        (b"```json\n{}\n```", "Markdown fence"),
        (b"[1]", "not an object"),
        (TEXT.encode()[:-1], "valid JSON"),
        (TEXT.encode("latin-1"), "UTF-8"),
        (b'{"fp16": {}, "fp16": {}}', "'fp16' appears 2 times"),
    ],
)
def test_bad_files(tmp_path, data, message):
    (tmp_path / "ds.json").write_bytes(data)
    with pytest.raises(ValueError, match=f"ds.json.*{message}"):
        ConfigBridge(tmp_path / "ds.json")


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.json"):
        ConfigBridge(str(tmp_path / "absent.json"))


def adam(**params):
    return {"optimizer": {"type": "Adam", "params": params}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bf16": {"enable": True}}, "'bf16.enable'.*'bf16.enabled'"),
        ({"zero_optimization": {"gradient_clipping": 1}}, "'zero_optimization.gradient_clipping'.*'gradient_clipping'"),
        ({"zero_optimization": {"nvme_path": "x"}}, "offload_param.nvme_path' or .*offload_optimizer.nvme_path"),
        ({"fp16": True}, "'fp16' is True.*'enabled'"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": {"loss_scale": -1}}, "'fp16.loss_scale' is -1"),
        ({"gradient_clipping": "0,5"}, "'gradient_clipping' is '0,5'"),
        ({"gradient_accumulation_steps": 1.5}, "'gradient_accumulation_steps' is 1.5"),
        ({"zero_optimization": {"offload_param": {"device": "ssd"}}}, "'ssd'.*'nvme'"),
        ({"zero_optimization": {"cpu_offload": True, "offload_optimizer": {}}}, "both 'cpu_offload'"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow.*change the results.*puts off the update"),
        ({"amp": {"enabled": True}}, "'amp'.*change the results.*Apex"),
        ({"gradient_allreduce_op": "sum"}, "change the results.*averaged"),
        ({"tensor_parallel": {"autotp_size": 2}}, "'tensor_parallel'.*change the results"),
        ({"quantization": {"torchao": {"fp8": {"enabled": True}}}}, "'quantization'.*quantizes"),
        ({"torch_autocast": {"enabled": True, "dtype": "int8"}}, "'torch_autocast.dtype' is 'int8'"),
        ({"optimizer": {"type": "Muon", "params": {"per_head_muon": True}}}, "per_head_muon.*orthogonalized whole"),
        ({"optimizer": {"type": "Lion", "params": {"betas": [0.9]}}}, "betas.*two numbers"),
        ({"optimizer": {"type": "Muon", "params": {"muon_lr": -1}}}, "lr is -1"),
        ({"optimizer": {"type": "OneBitAdam"}}, "'OneBitAdam'.*configure_optimizers"),
        (adam(weight_dekay=1), "'optimizer.params.weight_dekay'.*'optimizer.params.weight_decay'"),
        (adam(max_grad_norm=1), "'gradient_clipping'"),
        (adam(bias_correction=False), "bias_correction.*change the results"),
        (adam(lr=-1), "learning rate"),
        ({"scheduler": {"type": "WarmupDecay"}}, "'WarmupDecayLR'"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "'scheduler.params.total_num_steps' is missing"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 1}}}, "'scheduler.params.warmup_num_steps'"),
        ({"scheduler": {"type": "StepLR"}}, "'scheduler.params.step_size' is missing"),
    ],
)
def test_errors_name_the_key(config, message):
    with pytest.raises(ValueError, match=message):
        ConfigBridge(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_comment": "for two cards"}, r"'_comment' is ignored. DeepSpeed has no such key.$"),
        ({"micro_batch_size_per_gpu": 8}, "'micro_batch_size_per_gpu'.*mean 'train_micro_batch_size_per_gpu'"),
        ({"lr_scheduler": {"type": "WarmupLR"}}, "'lr_scheduler'.*mean 'scheduler'"),
        ({"FP16": {"enabled": True}}, "'FP16'.*'fp16'"),
        ({"fp16": {"opt_level": "O2"}}, "'fp16.opt_level' is ignored"),
        ({"bf16": {"loss_scale": 128}}, "'bf16.loss_scale'.*key of 'fp16'"),
        ({"offload_param": {"device": "cpu"}}, "'offload_param'.*'zero_optimization.offload_param'"),
        ({"optimizer": {"params": {"lr": 1}}}, "'optimizer' is ignored. It has no 'type'"),
        ({"fp16": {"fp16_master_weights_and_grads": True}}, "master_weights_and_grads' is ignored.*more memory"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "gradients' is ignored.*aren't quantized"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "'stage' of 1 or more, but there is none"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "'stage' of 3, but it is 2"),
        ({"dataloader_drop_last": True}, "drop_last=True"),
    ],
)
def test_an_ignored_key_gets_one_warning_and_changes_nothing(config, message):
    bridge, plain = ConfigBridge(config), ConfigBridge({})
    with pytest.warns(UserWarning, match=message) as warnings:
        for _ in range(2):
            bridge.report(on_deepspeed=False)
    assert len(warnings) == 1 and bridge.homes == (None, None)
    assert bridge.config.model_dump(exclude="zero_optimization") == plain.config.model_dump(exclude="zero_optimization")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": {"type": "Adam", "lr": 1}}, "'optimizer.lr'.*'optimizer.params.lr'"),
        (adam(fp32_optimizer_states=False), "fp32_optimizer_states' is ignored"),
        ({"optimizer": {"type": "Muon", "params": {"momentun": 0.9}}}, "momentun' is ignored.*'momentum'"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cosine"}}}, "'cosine'.*'log'"),
    ],
)
def test_ignored_keys_of_the_optimizer_and_the_scheduler(config, message):
    with pytest.warns(UserWarning, match=message):
        ConfigBridge(config).report(on_deepspeed=True)


@pytest.mark.filterwarnings("error")
def test_deepspeed_gets_what_it_can_use_and_no_more():
    kept = {"fp16": {"fp16_master_weights_and_grads": True}, "steps_per_print": 5}
    off = {"amp": {"enabled": False}, "tensor_parallel": {"autotp_size": 1}, "gradient_allreduce_op": "Mean"}
    off |= {"compression_training": {"weight_quantization": {"shared_parameters": {"enabled": False}}}}
    bridge = ConfigBridge(kept | off)
    bridge.report(on_deepspeed=True)
    assert bridge.values == kept


@given(st.sampled_from(["gradient_accumulation_steps", "zero_optimization", "scheduler"]), st.data())
@settings(derandomize=True, deadline=None, max_examples=30)
def test_a_dropped_letter_leads_to_the_key(key, data):
    index = data.draw(st.integers(0, len(key) - 1))
    with pytest.warns(UserWarning, match=f"Did you mean '{key}'"):
        ConfigBridge({key[:index] + key[index + 1 :]: 1}).report(on_deepspeed=False)


@pytest.mark.parametrize(
    ("zero", "homes", "unused"),
    [
        (True, (None, None), 0),
        ({"stage": 2, "cpu_offload": True}, (None, "cpu"), 0),
        ({"stage": 3, "cpu_offload_param": True, "offload_optimizer": {"device": "none"}}, ("cpu", None), 0),
        ({"stage": 3, "offload_optimizer": {"device": "cpu", "nvme_path": "x"}}, (None, "cpu"), 1),
        ({"stage": 2, "offload_param": {"device": "nvme", "nvme_path": "x"}}, (None, None), 0),
        ({"stage": 3, "overlap_comm": True, "zero_quantized_weights": False}, (None, None), 2),
    ],
)
def test_homes(zero, homes, unused):
    bridge = ConfigBridge({"zero_optimization": zero})
    assert (bridge.homes, bridge.offload_folder, len(bridge.unused)) == (homes, None, unused)


def test_the_dict_is_left_alone():
    config = copy.deepcopy(CONFIG) | adam(adam_w_mode=False, lr="1e-3")
    before = copy.deepcopy(config)
    ConfigBridge(config)
    assert config == before


def test_without_deepspeed():
    script = """
import sys
import lightning_offload
assert "deepspeed" not in sys.modules
sys.modules["deepspeed"] = None
from lightning_offload.integrations.deepspeed.strategy import ConfigBridge, DeepSpeedOffloadStrategy
ConfigBridge({"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupLR"}})
DeepSpeedOffloadStrategy()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "pip install 'deepspeed>=" in result.stderr.splitlines()[-1]
