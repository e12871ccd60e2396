from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import sim


def pinned(value):
    return torch.full((4,), float(value)).pin_memory()


def ready(value, device="sim:0"):
    tensor = torch.full((4,), float(value), device=device)
    torch.accelerator.synchronize(device)
    return tensor


def missing_wait():
    return pytest.raises(RuntimeError, match="Missing wait")


def test_a_consumer_must_wait_for_the_upload():
    target, side = ready(0), torch.Stream("sim:0")
    with side:
        target.copy_(pinned(1), non_blocking=True)
    with missing_wait():
        target.sum()
    torch.accelerator.current_stream().wait_event(side.record_event())
    assert target.sum().item() == 4


@pytest.mark.parametrize("download", [True, False])
def test_a_side_stream_must_wait_for_the_kernel(download):
    device, host, side = ready(1), pinned(0), torch.Stream("sim:0")
    result = device.mul_(2) if download else device * 2
    target, source = (host, device) if download else (device, host)
    with side, missing_wait():
        target.copy_(source, non_blocking=True)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        target.copy_(source, non_blocking=True)
    side.synchronize()
    assert result.tolist() == [2] * 4
    assert target.tolist() == source.tolist()


def test_an_event_covers_only_what_preceded_it():
    first, second, side = ready(0), ready(0), torch.Stream("sim:0")
    with side:
        first.copy_(pinned(1), non_blocking=True)
        event = side.record_event()
        second.copy_(pinned(2), non_blocking=True)
    event.wait()
    assert first.sum().item() == 4
    with missing_wait():
        second.sum()


def test_separate_parts_of_a_buffer_need_no_wait():
    buffer = ready(1)
    with torch.Stream("sim:0"):
        buffer[:2].copy_(pinned(0)[:2], non_blocking=True)
    assert buffer[2:].sum().item() == 2


def slice_of(buffer, begin, end):
    return torch.empty(0, device=buffer.device).set_(buffer.untyped_storage()[begin:end])


def test_slices_of_a_storage_share_its_history():
    buffer, side = ready(1), torch.Stream("sim:0")
    with side:
        slice_of(buffer, 4, 12).copy_(pinned(0)[:2], non_blocking=True)
    assert slice_of(buffer, 12, 16).sum().item() == 1
    for overlapping in (slice_of(buffer, 8, 16), slice_of(buffer, 0, 8), buffer):
        with missing_wait():
            overlapping.sum()
    torch.accelerator.current_stream().wait_stream(side)
    assert buffer.tolist() == [1, 0, 0, 1]


def test_a_read_of_one_part_is_remembered_after_writes_to_the_others():
    buffer, side = ready(1), torch.Stream("sim:0")
    with side:
        buffer[1:3].sum()
    buffer[:1].zero_()
    buffer[3:].zero_()
    with missing_wait():
        buffer[2:3].zero_()


def test_several_threads_wait_for_their_own_downloads():
    def read(event, host):
        event.synchronize()
        return host.tolist()

    with ThreadPoolExecutor(4) as pool:
        futures = []
        for value in range(200):
            host = torch.full((4,), float(value), device="sim").to("cpu", non_blocking=True)
            futures.append(pool.submit(read, torch.accelerator.current_stream().record_event(), host))
    assert [future.result() for future in futures] == [[value] * 4 for value in range(200)]


@pytest.mark.parametrize(
    "wait",
    [
        lambda event: event.synchronize(),
        lambda event: torch.accelerator.current_stream().synchronize(),
        lambda event: torch.accelerator.synchronize(),
        lambda event: torch.ones(1, device="sim").item(),
        lambda event: torch.ones(1).to("sim", non_blocking=True),
        lambda event: any(event.query() for _ in range(10)),
    ],
)
def test_a_download_is_nan_until_the_host_waits(wait):
    host = ready(3).to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    torch.accelerator.synchronize(1)
    torch.Stream("sim:0").synchronize()
    assert not event.query()
    assert host.isnan().all()
    wait(event)
    assert host.tolist() == [3] * 4
    assert event.query()


def test_the_host_must_not_change_a_source_too_early():
    host = pinned(1)
    late = host.to("sim", non_blocking=True)
    host.fill_(2)
    assert late.tolist() == [2] * 4
    host.to("sim", non_blocking=True).sum()
    host.fill_(3)
    with missing_wait():
        torch.accelerator.synchronize()


@pytest.mark.parametrize("protection", ["none", "record_stream", "wait"])
def test_freeing_the_source_of_a_copy(protection):
    source, host, side = ready(5), pinned(0), torch.Stream("sim:0")
    with side:
        host.copy_(source, non_blocking=True)
    if protection == "record_stream":
        source.record_stream(side)
    if protection == "wait":
        torch.accelerator.current_stream().wait_stream(side)
    del source
    side.synchronize()
    assert host.isnan().all() if protection == "none" else host.tolist() == [5] * 4


def test_memory_freed_under_another_streams_kernel_is_unsafe_to_reuse():
    side = torch.Stream("sim:0")
    with side:
        staged = pinned(1).to("sim", non_blocking=True)
    torch.accelerator.current_stream().wait_stream(side)
    staged.sum()
    del staged
    with side, missing_wait():
        pinned(2).to("sim", non_blocking=True)


def test_new_memory_may_still_be_in_use_on_its_stream():
    torch.ones(4, device="sim")
    fresh = torch.empty(4, device="sim")
    with torch.Stream("sim:0"), missing_wait():
        fresh.copy_(pinned(1), non_blocking=True)


def test_a_copy_between_devices_orders_both_current_streams():
    moved = (torch.ones(4, device="sim:0") * 2).to("sim:1", non_blocking=True)
    with torch.Stream("sim:1"), missing_wait():
        moved.sum()
    assert moved.sum().item() == 8


def test_the_current_device():
    with torch.accelerator.device_index(1):
        assert torch.ones(1, device="sim").device.index == torch.Stream().device_index == 1
    assert torch.accelerator.current_device_index() == 0


def test_streams_work_in_backward():
    x, host, side = ready(3, "sim:1").requires_grad_(), pinned(0), torch.Stream("sim:1")

    def download(param):
        side.wait_stream(torch.accelerator.current_stream(1))
        with side:
            host.copy_(param.grad, non_blocking=True)

    x.register_post_accumulate_grad_hook(download)
    x.to("sim:0").square().sum().backward()
    assert host.isnan().all()
    side.synchronize()
    assert host.tolist() == [6] * 4


def test_trace():
    target, host, side = ready(0), pinned(1), torch.Stream("sim:0")
    with sim.trace() as events:
        with side:
            target.copy_(host, non_blocking=True)
        torch.accelerator.current_stream().wait_stream(side)
        target.neg_().cpu()
        torch.accelerator.synchronize(1)
    assert events == [
        ("copy", "h2d", 0, side.stream_id, 16, False),
        ("record", "event", 0, side.stream_id, 0, False),
        ("wait", "event", 0, 0, 0, False),
        ("kernel", "neg_", 0, 0, 0, False),
        ("copy", "d2h", 0, 0, 16, True),
        ("sync", "device", 1, 0, 0, True),
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.booleans()), max_size=20))
def test_properly_ordered_work_equals_running_it_at_once(program):
    tensors = [pinned(0), pinned(1), ready(2), ready(3), ready(4, "sim:1"), ready(5, "sim:1")]
    expected = list(range(6))
    previous = torch.accelerator.current_stream()
    for source, target, increment in program:
        if source == target or max(source, target) < 2:
            continue
        on_device = source if source >= 2 else target
        stream = torch.Stream(tensors[on_device].device)
        stream.wait_stream(previous)
        with stream:
            tensors[target].copy_(tensors[source], non_blocking=True)
            tensors[on_device].add_(increment)
        expected[target] = expected[source]
        expected[on_device] += increment
        previous = stream
    previous.synchronize()
    assert [tensor[0].item() for tensor in tensors] == expected
