import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests import sim


def first(output):
    return output[0] if isinstance(output, tuple) else output


def train(build, loss_of, device, dtype=None, **optimizer_options):
    torch.manual_seed(0)
    model = build().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4, **optimizer_options)
    scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=2.0**18, enabled=dtype == torch.float16)
    for _ in range(6 if scaler.is_enabled() else 2):
        optimizer.zero_grad()
        with torch.autocast(torch.device(device).type, dtype, enabled=dtype is not None):
            loss = loss_of(model, device)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    return model


def assert_trains_as_on_cpu(build, loss_of, exact=True, **options):
    actual, expected = (train(build, loss_of, device, **options) for device in ("sim:1", "cpu"))
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    assert_close(actual.state_dict(), expected.state_dict(), check_device=False, **tolerance)
    return actual, expected


def squares(model, device):
    return first(model(torch.randn(2, 4, 8).to(device))).float().square().mean()


def convolutional():
    return nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(6, 8), nn.LayerNorm(8))


def attention(dropout=0.0):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("build", [convolutional, attention])
def test_training_equals_the_cpus_bit_for_bit(build, dtype, options):
    assert_trains_as_on_cpu(build, squares, dtype=dtype, **options)


@pytest.mark.parametrize("build", [lambda: nn.LSTM(8, 4, 2), lambda: nn.GRU(8, 4), lambda: attention(0.3)])
def test_recurrent_layers_and_dropout_equal_the_cpus_to_rounding(build):
    actual, expected = assert_trains_as_on_cpu(build, squares, exact=False)
    with torch.inference_mode():
        x = torch.randn(2, 4, 8)
        assert_close(first(actual.eval()(x.to("sim:1"))).cpu(), first(expected.eval()(x)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(64, device="sim:0", requires_grad=True)
    y = checkpoint(nn.Dropout(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def llama(transformers):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))


def gpt2(transformers):
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def t5(transformers):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def language_loss(model, device):
    tokens = torch.randint(32, (2, 6)).to(device)
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("build", [llama, gpt2, t5])
def test_language_models_train_and_generate(build):
    transformers = pytest.importorskip("transformers")
    models = assert_trains_as_on_cpu(lambda: build(transformers), language_loss, exact=build is llama)
    actual, expected = (m.eval().generate(torch.tensor([[3, 4]], device=m.device), max_new_tokens=4) for m in models)
    assert actual.tolist() == expected.tolist()


def test_autocast_lowers_matmuls_and_not_losses():
    x = torch.ones(2, 2, device="sim")
    with torch.autocast("sim", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
        assert nn.functional.mse_loss(x @ x, x @ x).dtype == torch.float32
        assert (x.cpu() @ x.cpu()).dtype == torch.float32


def test_modes_see_the_users_operators_alone():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    host = torch.ones(2).pin_memory()
    with Watch(), torch.device("sim:0"):
        host.to("sim", non_blocking=True).add(torch.ones(2)).to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
    assert seen == ["_to_copy.default", "ones.default", "add.Tensor", "_to_copy.default"]


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = convolutional()

    def training_step(self, batch):
        output = self.net(batch)
        self.seen = output.device, output.dtype
        self.log("loss", loss := output.float().square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(**arguments):
    torch.manual_seed(0)
    model = Regression()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    loader = DataLoader(torch.randn(8, 4, 8), batch_size=2, pin_memory=True)
    Trainer(max_epochs=1, gradient_clip_val=0.5, **quiet, **arguments).fit(model, loader)
    return model


@pytest.mark.parametrize(("precision", "index"), [("32-true", 0), ("bf16-mixed", 1), ("bf16-true", 0)])
def test_the_stock_trainer_gives_the_cpus_weights(precision, index):
    actual, expected = fit(**sim.stock(precision, index)), fit(accelerator="cpu", precision=precision)
    assert actual.seen == (torch.device("sim", index), expected.seen[1])
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_stock_trainer_scales_float16():
    assert fit(**sim.stock("16-mixed")).seen == (torch.device("sim:0"), torch.float16)


@pytest.mark.parametrize(("devices", "indices"), [(1, [0]), (2, [0, 1]), ([1], [1]), (-1, [0, 1])])
def test_device_choices(devices, indices):
    assert sim.SimAccelerator.parse_devices(devices) == indices
