"""Code that we don't control computes the same when its tensors go to disk."""

import pytest
import torch

from lightning_offload.storage.gauge import HostGauge
from lightning_offload.storage.host import Host, home_of
from lightning_offload.storage.pool import whole_pages
from lightning_offload.storage.spill import Spill

SHAPE = (1031, 1283)  # More than one piece, and no whole number of pages.

DIRECT = {
    "normal": lambda tensor: tensor.normal_(1, 2),
    "uniform": lambda tensor: tensor.uniform_(-1, 1, generator=torch.Generator().manual_seed(3)),
    "transposed_target": lambda tensor: tensor.T.normal_(),
    "fill": lambda tensor: tensor.fill_(2),
    "zero": lambda tensor: tensor.zero_(),
    "copy": lambda tensor, source=torch.rand(SHAPE): tensor.copy_(source),  # noqa: B008
    "narrowing_copy": lambda tensor, source=torch.rand(SHAPE).double(): tensor.copy_(source),  # noqa: B008
}
OTHERS = {
    "some_rows": lambda tensor: tensor[100:].normal_(),
    "some_columns": lambda tensor: tensor[:, ::2].zero_(),
    "broadcast": lambda tensor: tensor.copy_(torch.rand(SHAPE[1])),
    "transposed_source": lambda tensor: tensor.copy_(torch.rand(SHAPE[::-1]).T),
    "itself": lambda tensor: tensor.copy_(tensor.data),
    "truncated": torch.nn.init.trunc_normal_,
}


@pytest.mark.parametrize("name", [*DIRECT, *OTHERS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_writing_to_a_spilled_tensor(tmp_path, name, dtype):
    def run():
        torch.manual_seed(0)
        tensor = torch.ones(SHAPE, dtype=dtype).add_(1)  # This leaves changed pages in the mapping.
        alias, version, before = tensor.data, tensor._version, host.meter.disk_written
        (DIRECT | OTHERS)[name](tensor)
        return (alias, tensor._version - version, torch.rand(3)), host.meter.disk_written - before

    host = Host(tmp_path / "offload")
    expected, _ = run()
    with Spill(host, HostGauge(1 << 60), threshold=0, advance=None):
        actual, written = run()
    host.close()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert home_of(actual[0]) == "disk" and (written == whole_pages(actual[0].nbytes) or name in OTHERS)


WHOLE = {
    "cat": lambda x, y: [torch.cat([x.view(-1), y.view(-1).double()])],
    "clone": lambda x, y: [x.T.clone(), x[:, ::2].clone()],
    "pointwise": lambda x, y: [x.neg(), x * 2, 1 - x.T, x.sub(y[0], alpha=3), x > y, x**2, x.clamp(max=0.5), x.sqrt()],
    "foreach": lambda x, y: torch._foreach_add(torch._foreach_div([x, y], [2, 3]), [y, x], alpha=2),
    "foreach_packed": lambda x, y: torch._foreach_addcmul([x, y], [y, x], [y, y], torch.tensor([2.0, 3.0])),
    "in_place": lambda x, y: torch._foreach_mul_(both := [x.clone(), y.clone().add_(1)], 2) and both,
}


@pytest.mark.parametrize("name", WHOLE)
def test_results_that_ram_cannot_hold(tmp_path, name):
    host, inputs = Host(tmp_path / "offload"), (torch.rand(301, 283), torch.rand(301, 283))
    expected = WHOLE[name](*inputs)
    with Spill(host, HostGauge(0), threshold=0, advance=None):
        actual = WHOLE[name](*inputs)
    host.close()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert {home_of(each) for each in actual} == {"disk"}
