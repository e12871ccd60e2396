import copy
import io

import pytest
import torch

from tests import sim

KIB = 1024


def block(nbytes, device="sim:0"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def test_install_is_idempotent():
    sim.install()
    assert torch.accelerator.current_accelerator(check_available=True).type == "sim"
    assert torch.accelerator.device_count() == 2


def test_each_device_has_its_own_capacity():
    sim.set_capacity(0, torch.accelerator.memory_allocated(0) + 8 * KIB)
    held = block(6 * KIB)
    assert torch.accelerator.get_memory_info(0)[0] == 2 * KIB
    with pytest.raises(torch.OutOfMemoryError):
        block(4 * KIB)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    block(64 * KIB, "sim:1")
    del held
    block(8 * KIB)


def test_a_third_device_is_refused():
    with pytest.raises(RuntimeError, match="Invalid device"):
        block(1, "sim:2")
    with pytest.raises(ValueError, match="sim:2"):
        sim.set_capacity(2, 1)


def test_the_tests_peak_survives_a_reset_through_torch():
    base = torch.accelerator.memory_allocated(1)
    block(8 * KIB, "sim:1")
    assert torch.accelerator.max_memory_allocated(1) == torch.accelerator.max_memory_reserved(1) == base + 8 * KIB
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats(1)
    assert torch.accelerator.max_memory_allocated(1) == torch.accelerator.memory_reserved(1) == base
    assert sim.peak(1) == base + 8 * KIB
    sim.reset()
    assert sim.peak(1) == base


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fresh_memory_is_nan(dtype):
    assert torch.empty(5, dtype=dtype, device="sim").isnan().all()
    assert torch.empty(5, dtype=dtype, pin_memory=True).isnan().all()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + torch.ones(2, device="sim:1"),
        lambda x: x + torch.ones((), device="sim:1"),
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: torch.ones(()).add_(x[0]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.nn.functional.embedding(torch.tensor([0]), x[None]),
        lambda x: torch.nn.functional.linear(x, torch.ones(2, 2)),
        lambda x: torch.nn.functional.conv1d(x[None, None], torch.ones(1, 1, 1)),
    ],
)
def test_mixed_devices_raise(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(2, device="sim:0"))


def test_host_scalars_and_indices_are_allowed():
    x = torch.arange(3.0, device="sim:1") * torch.tensor(2.0)
    x[torch.tensor([0])] = 7.0
    assert x[torch.tensor([0, 2])].tolist() == [7, 4]


def test_a_parameter_keeps_its_identity_across_devices():
    param = torch.nn.Parameter(torch.ones(3))
    for device in ("sim:0", "sim:1", "cpu"):
        param.data = param.data.to(device)
        param.grad = None
        (param * param).sum().backward()
        assert param.grad.device == torch.device(device)
        assert param.grad.tolist() == [2, 2, 2]


def test_resizing():
    x, out = torch.arange(4.0, device="sim:1"), torch.empty(0, device="sim:1")
    assert torch.add(x, 1, out=out) is out
    assert out.resize_(1000)[:4].tolist() == [1, 2, 3, 4]
    assert out.untyped_storage().device == x.device
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        out.sum()


def test_save_and_deepcopy():
    x, file = torch.arange(6.0, device="sim:1")[2:], io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for twin in (torch.load(file), copy.deepcopy(x)):
        assert torch.equal(twin, x)
        assert twin.data_ptr() != x.data_ptr()
