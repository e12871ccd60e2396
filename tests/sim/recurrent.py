"""The fused recurrent cells that torch expects of an accelerator, and that have no CPU kernel."""

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, forget, candidate, emit = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(inputs, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (state - new) * (input_keep + hidden_keep).sigmoid() + new, state.new_empty(0)


def register_cells() -> torch.library.Library:
    """Register the cells for as long as the returned library lives."""
    library = torch.library.Library("aten", "IMPL")
    # Above autograd, which then derives their backward; and below it, for inference mode.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    return library
