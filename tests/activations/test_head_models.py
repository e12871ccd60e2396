"""Unchanged transformers models get their loss in chunks."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from lightning_offload.activations.head import deferred_linear, is_deferred
from tests import parity
from tests.activations.test_head import DEVICES

VOCABULARY = 101
DECODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
HALVES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
BART = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in HALVES.items()}
MODELS = {
    "LlamaForCausalLM": DECODER,
    "Gemma2ForCausalLM": {**DECODER, "head_dim": 8, "final_logit_softcapping": 0.5},
    "CohereForCausalLM": DECODER,
    "GraniteForCausalLM": {**DECODER, "logits_scaling": 3.0},
    "PhiForCausalLM": DECODER,
    "OPTForCausalLM": {"hidden_size": 16, "ffn_dim": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": {"d_model": 16, **BART},
}


class DeferHead(TorchFunctionMode):
    def __init__(self, model, chunk_bytes=2**13):
        super().__init__()
        self.weight, self.chunk_bytes, self.events = model.get_output_embeddings().weight, chunk_bytes, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1] is self.weight:
            return deferred_linear(*args, chunk_bytes=self.chunk_bytes, notify=self.events.append)
        return func(*args, **kwargs or {})


def build(name, device, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=vocabulary, bos_token_id=1, eos_token_id=2, **MODELS[name]))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.to(device).eval()


def batch(device, shape=(2, 9)):
    tokens = torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens.to(device), "labels": tokens.masked_fill(tokens % 5 == 0, -100).to(device)}


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients(name, device, mixed):
    stock, model = build(name, device), build(name, device)
    with torch.autocast(device, torch.bfloat16, enabled=mixed):
        expected = stock(**batch(device))
    expected.loss.backward()
    with DeferHead(model) as mode:
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            output = model(**batch(device))
        output.loss.backward()
        assert output.to_tuple()[1] is output["logits"]
    assert mode.events == [True] and is_deferred(output.logits)
    assert_close(output.loss, expected.loss)
    ours, theirs = (torch.cat([param.grad.flatten() for param in each.parameters()]) for each in (model, stock))
    assert (ours - theirs).norm() < (1e-2 if mixed else 1e-5) * theirs.norm()
    assert_close(output.logits.cpu(), expected.logits.cpu())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MODELS)
def test_validation(name, mode):
    model = build(name, "cpu")
    with mode():
        expected = model(**batch("cpu"))
        with DeferHead(model) as deferring:
            output = model(**batch("cpu"))
    assert deferring.events == [True]
    assert_close((output.loss, output.logits), (expected.loss, expected.logits))


def test_generation():
    model, prompt = build("LlamaForCausalLM", "cpu"), batch("cpu")["input_ids"]
    expected = model.generate(prompt, max_new_tokens=3, do_sample=False)
    with DeferHead(model) as mode:
        assert model.generate(prompt, max_new_tokens=3, do_sample=False).equal(expected)
    assert mode.events == [False] * 3


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma2ForCausalLM", "BartForConditionalGeneration"])
def test_a_step_takes_less_than_the_logits_would(name):
    model, tokens = build(name, parity.DEVICE, vocabulary=8192), batch(parity.DEVICE, (16, 32))
    with parity.added_peak() as added, DeferHead(model, 2**20):
        output = model(**tokens)
        output.loss.backward()
    assert added[0] < output.logits.nbytes / 3
