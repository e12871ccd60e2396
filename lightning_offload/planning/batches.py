"""Turn a model and a description of its batches into a step that can be traced."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_offload.compat import bitsandbytes
from lightning_offload.compat.torch import tree_leaves, tree_map_only


def twin_of(model: nn.Module) -> nn.Module:
    """Return a copy that shares the model's tensors, on which a trace may leave what it likes."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    held = chain(model.parameters(), model.buffers(), attributes)
    shared = (each for each in held if isinstance(each, Tensor) or bitsandbytes.is_state(each))
    try:
        return copy.deepcopy(model, {id(each): each for each in shared})
    except Exception as error:  # Any attribute may refuse, with any type of error.
        raise ValueError(
            f"The model can't be traced, since it can't be copied: {error}. "
            "Leave out the batch, and give the size of the activations instead."
        ) from error


def output_layer(model: nn.Module) -> nn.Module | None:
    """Return the layer that makes the logits over a vocabulary, in a Hugging Face model or a wrapper around one."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return next((getter() for getter in getters if getter is not None), None)


def token_batch(model: nn.Module, batch_size: int, sequence_length: int, training: bool) -> dict[str, Tensor]:
    """Return a batch as a Hugging Face tokenizer gives it, without padding."""
    tokens = torch.ones(batch_size, sequence_length, dtype=torch.long, device="cpu")
    labelled = training and output_layer(model) is not None
    return {"input_ids": tokens, "attention_mask": tokens} | ({"labels": tokens} if labelled else {})


def tensors_in(batch: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [each for each in leaves if isinstance(each, Tensor)]


def run_batch(model: nn.Module, batch: Any, training: bool, dtype: torch.dtype | None) -> Tensor:
    """Return the loss, or the sum of the first output if there is none."""
    batch = dict(batch) if isinstance(batch, Mapping) and not isinstance(batch, dict) else batch
    # Floats are converted as the Trainer converts them.
    batch = tree_map_only(Tensor, lambda each: each.detach().to(dtype if each.is_floating_point() else None), batch)
    step = getattr(model, "training_step" if training else "predict_step", None)
    with torch.set_grad_enabled(training):
        if step is not None:
            takes_index = step.__code__.co_argcount > 2 if hasattr(step, "__code__") else True
            output = step(batch, 0) if takes_index else step(batch)
        elif isinstance(batch, dict):
            output = model(**batch)
        else:
            output = model(*batch) if isinstance(batch, list | tuple) else model(batch)
        if isinstance(output, Mapping):
            output = output["loss"] if output.get("loss") is not None else list(output.values())
        results = [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.is_floating_point()]
        if training and not any(each.requires_grad for each in results[:1]):
            raise ValueError("the step returned no loss that needs a gradient")
        return results[0].sum() if training else torch.zeros((), device="cpu")
