import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from lightning_offload.planning.blocks import split_model


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)


def stack():
    return Holder(embed=nn.Embedding(8, 4), layers=nn.ModuleList([Layer(), Layer()]), head=nn.Linear(4, 8))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def names(model, *args, **kwargs):
    layout = split_model(model, *args, **kwargs)
    assert list(layout.tensors) and {key for block in layout.blocks for key in block.keys} == set(layout.tensors)
    assert set(layout.tensors) == set(dict(model.named_parameters())) | set(dict(model.named_buffers()))
    for block in layout.blocks:
        assert all(getattr(module, attr) is layout.tensors[key] for module, attr, key in block.members)
    return [block.name for block in layout.blocks]


def test_repeated_modules_are_blocks():
    assert names(stack()) == ["embed", "layers.0", "layers.1", "head"]


def test_stages_are_opened():
    stages = nn.Sequential(*(Holder(layers=nn.Sequential(Layer(), Layer())) for _ in range(2)))
    assert names(stages) == ["0.layers.0", "0.layers.1", "1.layers.0", "1.layers.1"]


def test_lists_of_modules_are_never_blocks():
    pairs = nn.ModuleList(nn.ModuleList([nn.LayerNorm(4), nn.Linear(4, 4)]) for _ in range(2))
    assert names(Holder(pairs=pairs)) == ["pairs.0.0", "pairs.0.1", "pairs.1.0", "pairs.1.1"]


def test_helper_children_stay_with_their_module():
    model = Holder(attention=nn.MultiheadAttention(4, 2), normed=weight_norm(nn.Linear(4, 4, bias=False)))
    assert names(model) == ["attention", "normed"]


def test_a_container_is_a_block_for_its_own_tensors_only():
    extras = nn.ModuleDict({"a": nn.ParameterList([torch.zeros(1)])})
    model = Holder(net=Holder(scale=nn.Parameter(torch.ones(1)), extras=extras, fc=nn.Linear(4, 4)))
    assert names(model) == ["net", "net.fc"]
    assert split_model(model).blocks[0].keys == ["net.scale", "net.extras.a.0"]


def test_a_module_registered_twice_is_one_block():
    shared = nn.Linear(4, 4)
    assert names(Holder(a=shared, b=shared, lazy=nn.LazyLinear(4))) == ["a", "lazy"]


def test_a_wrapped_hugging_face_model_uses_its_own_list_and_keeps_ties():
    model = Holder(net=llama(), extra=nn.ModuleList([Layer(), Layer()]))
    inner = ["embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"]
    assert names(model) == [*(f"net.model.{name}" for name in inner), "net.lm_head", "extra.0", "extra.1"]
    assert split_model(model).blocks[5].keys == ["net.model.embed_tokens.weight"]


def test_adapters_stay_with_their_layer():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    assert len(names(model)) == 6
    assert "base_model.model.model.layers.0.self_attn.q_proj" in names(model, [])


@pytest.mark.parametrize("listed", [["Sequential"], [nn.Sequential], "Sequential"])
def test_listed_classes_replace_the_default(listed):
    assert names(stack(), listed)[1:3] == ["layers.0.norm", "layers.0.mlp"]


def test_a_map_splits_a_default_block_but_not_a_listed_one():
    device_map = {"": "cpu", "layers.1.norm": "disk"}
    assert names(stack(), device_map=device_map)[1:4] == ["layers.0", "layers.1.norm", "layers.1.mlp.0"]
    with pytest.raises(ValueError, match="splits 'layers.1'.*Layer"):
        split_model(stack(), ["Layer"], device_map)


def test_wrong_names_get_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'Layer'"):
        split_model(stack(), ["layer"])
    with pytest.raises(ValueError, match="Did you mean 'net.layers.0'"):
        split_model(Holder(net=stack()), device_map={"layers.0": 0})
    with pytest.raises(ValueError, match="'layers.2'.*no such module"):
        split_model(stack(), device_map={"layers.2": 0, "": "cpu"})
