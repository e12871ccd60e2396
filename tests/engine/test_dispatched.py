"""A model from `from_pretrained(device_map=...)` trains as the same model does when it is loaded whole."""

from functools import partial

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_offload.runtime import dispatched
from tests.models import Regressor
from tests.parity import Placement, assert_close, assert_offloaded, outcome

pytest.importorskip("accelerate")
MAPS = {
    "disk": {"": "disk"},
    "mixed": {"lm_head": "disk", "model.embed_tokens": "disk", "model.layers.0": "cpu", "model.layers.1": "disk"}
    | dict.fromkeys(("model.norm", "model.rotary_emb"), "cpu"),
}
IDS = torch.randint(64, (8, 6), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def load():
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**shape, vocab_size=64, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained("saved")
    return partial(
        transformers.AutoModelForCausalLM.from_pretrained, "saved", offload_folder="accelerate", use_kernels=False
    )


class Language(Regressor):
    def __init__(self, load, late=False):
        super().__init__((lambda: None) if late else load, data=lambda batches=0: DataLoader(IDS, 2))
        self.load = load

    def configure_model(self):
        self.net = self.load() if self.net is None else self.net

    def loss(self, batch):
        return self.net(input_ids=batch, labels=batch).loss


@pytest.mark.parametrize(
    ("device_map", "where", "late"),
    [("disk", "disk", False), ("mixed", "device", True), ("mixed", "disk-callback", False)],
)
def test_it_trains_and_resumes_like_the_stock_trainer(load, device_map, where, late):
    placement, outcomes = Placement.named(where), []
    for make, options in ((placement.stock, {}), (placement.offloaded, {"device_map": MAPS[device_map]})):
        for steps, path in ((2, None), (4, "half.ckpt")):
            trainer, module = make(max_steps=steps), Language(partial(load, **options), late)
            trainer.fit(module, ckpt_path=path)
            trainer.save_checkpoint("half.ckpt")
        outcomes.append(outcome(trainer, module))
    assert_close(*outcomes)
    assert_offloaded(trainer, placement)


def test_it_is_an_ordinary_model_afterwards_even_if_it_has_run(load):
    model = load(device_map=MAPS["disk"])
    expected = model(IDS).logits
    assert dispatched.is_dispatched(model) and model.lm_head.weight.is_meta
    dispatched.take_over(model)
    assert not dispatched.is_dispatched(model) and model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(vars(module).keys() & {"forward", "to", "hf_device_map"} for module in model.modules())
    assert torch.equal(model(IDS).logits, expected)
