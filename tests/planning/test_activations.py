import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_offload.planning.activations import TraceError, estimate
from lightning_offload.planning.blocks import split_model

WIDTHS = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "vocab_size": 1000}
SMALL = WIDTHS | {"num_hidden_layers": 3}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_key_value_heads=2, use_cache=False, **SMALL)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=3, n_head=4)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_model=64, d_ff=128, num_layers=2, vocab_size=1000, decoder_start_token_id=0)
    ),
    "mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(num_key_value_heads=2, **SMALL)),
}
TOKENS = torch.randint(1000, (2, 96), generator=torch.Generator().manual_seed(0))


def loss_of(model, tokens=TOKENS):
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss


def trace(model, tokens=TOKENS, **options):
    return estimate(lambda: loss_of(model, tokens), split_model(model), **options)


def really_saved(model, autocast):
    """The bytes that a real forward saves, apart from the weights and the logits."""
    weights, sizes = {each.untyped_storage().data_ptr() for each in model.state_dict().values()}, {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights and tensor.shape != (TOKENS.numel(), model.config.vocab_size):
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), torch.autocast("cpu", enabled=autocast):
        loss = loss_of(model)
    assert loss.requires_grad
    return sum(sizes.values())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_saved_bytes_are_those_of_a_real_forward(name, autocast):
    model = MODELS[name]()
    result = trace(model, autocast=torch.bfloat16 if autocast else None)
    assert bool(result.casts) == autocast
    assert sum(result.saved.values()) + sum(result.casts.values()) == pytest.approx(
        really_saved(model, autocast), rel=0.02
    )


def test_a_stack_by_hand():
    blocks = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(3))
    model, x = nn.Sequential(*blocks), torch.empty(100, 64, device="meta")
    result = estimate(lambda: model(x).sum(), split_model(model))
    # GELU's input and output, and the block's output, which the next one saves.
    assert result.saved["0"] == result.saved["1"] == 4 * 100 * (256 + 256 + 64)
    assert result.inputs["1"] == 4 * 100 * 64
    # Two gradients of the wide tensor, and one of the narrow. The weights' gradients don't count.
    assert result.transient == pytest.approx(4 * 100 * (256 + 256), abs=4 * 100 * 64)
    assert result.forward["1"].flops == {"matmul32": 2 * 2 * 100 * 64 * 256}
    assert (result.head, result.logits) == (None, 0)


def test_the_flops_are_those_that_torch_counts_in_a_real_step():
    model = MODELS["llama"]()
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        loss_of(model).backward()
    assert trace(model).flops == counter.get_total_flops()


def test_the_logits_are_counted_apart_and_all_grows_with_the_batch():
    model = MODELS["llama"]()
    small, large = trace(model), trace(model, TOKENS.repeat(4, 1))
    # The log-probabilities, and two gradients.
    assert small.head == "lm_head" and small.logits == pytest.approx(3 * 4 * TOKENS.numel() * 1000, rel=0.03)
    scaled = small.scaled(4)
    assert (scaled.logits, scaled.transient, scaled.peak, scaled.saved["model.layers.1"]) == pytest.approx(
        (large.logits, large.transient, large.peak, large.saved["model.layers.1"]), rel=0.03
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpointing_trades_saved_bytes_for_work(reentrant):
    model = MODELS["gpt2"]()
    plain = trace(model, accelerator=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed = trace(model, accelerator=True)
    assert checkpointed.saved["transformer.h.1"] == 4 * TOKENS.numel() * 64
    assert checkpointed.transient > 0.8 * plain.saved["transformer.h.1"]
    assert checkpointed.flops > plain.flops


def test_attention_with_dropout_is_quadratic_only_on_the_cpu():
    model = MODELS["gpt2"]()

    def growth(**options):
        short, long = (trace(model, TOKENS.repeat(1, n), **options).saved["transformer.h.1"] for n in (1, 8))
        return long / short

    assert growth(accelerator=True) == pytest.approx(8, rel=0.02) and growth() > 16


def test_a_model_far_larger_than_memory():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(hidden_size=16384, num_hidden_layers=2))
    result = trace(model, torch.ones(256, 8192, dtype=torch.long), autocast=torch.bfloat16)
    assert sum(result.saved.values()) > 2**40


class Counting(nn.Module):
    def __init__(self, then=lambda x: x):
        super().__init__()
        self.layer, self.norm, self.calls, self.then = nn.Linear(8, 8), nn.BatchNorm1d(8), torch.zeros(()), then

    def forward(self, x):
        self.calls += torch.rand(())
        return self.then(self.norm(self.layer(x))).sum()


def test_it_changes_no_tensor_and_draws_no_random_number():
    model, x = Counting(), torch.ones(4, 8)
    tensors, before = list(model.parameters()), {name: each.clone() for name, each in model.state_dict().items()}
    random = torch.get_rng_state()
    estimate(lambda: model(x), split_model(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(a is b and a.grad is None for a, b in zip(tensors, model.parameters(), strict=True))
    assert model.calls == 0 and torch.equal(random, torch.get_rng_state()) and not model.layer._forward_pre_hooks


def test_a_condition_on_values_is_taken_as_false_and_counted():
    model = Counting(lambda x: 1 / 0 if x.isnan().any() else x)
    assert estimate(lambda: model(torch.ones(4, 8)), split_model(model)).guesses == 1


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (lambda x: x[x > 0], "a size in or after 'norm' depends on the values of a tensor"),
        (lambda x: x @ torch.ones(3, 3), "it raised RuntimeError in or after 'norm'"),
    ],
)
def test_what_cannot_be_traced_says_where_and_leaves_the_model_whole(then, cause, capfd):
    model = Counting(then)
    weight = model.layer.weight
    with pytest.raises(TraceError, match=cause):
        estimate(lambda: model(torch.ones(4, 8)), split_model(model))
    assert model.layer.weight is weight and "Traceback" not in capfd.readouterr().err
