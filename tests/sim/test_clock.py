"""Schedules whose time can be worked out by hand."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from pytest import approx
from torch.nn.functional import scaled_dot_product_attention

from tests import sim
from tests.sim import turns

# A tensor of UNIT bytes takes 1 s on the link, 2 s on the disk, and 1 s for the device to fill.
UNIT = 4096
MACHINE = sim.Machine(
    device_memory=1 << 30,
    flops=2 * 32**3,
    device_bandwidth=UNIT,
    link=UNIT,
    cores=4,
    ram_bandwidth=4 * UNIT,
    disk=UNIT / 2,
    core_bandwidth=2 * UNIT,
)


def clock(shrink=1, python=False, **changes):
    return sim.Clock(replace(MACHINE, **changes), shrink, python)


def on_device(units=1):
    return torch.empty(units * UNIT // 4, device="sim:0")


def pinned(units=1):
    return torch.empty(units * UNIT // 4, pin_memory=True)


def copy_on(stream, target, source):
    with stream:
        target.copy_(source, non_blocking=True)
    return stream.record_event()


@pytest.fixture
def side():
    return torch.Stream("sim:0")


@pytest.mark.parametrize(("bandwidth", "shrink", "seconds"), [(1e9, 1, 1), (UNIT, 1, 3), (1e9, 2, 8), (UNIT, 2, 12)])
def test_a_kernel_takes_the_longer_of_its_operations_and_its_bytes(bandwidth, shrink, seconds):
    a, b = on_device().view(32, 32), on_device().view(32, 32)
    with clock(shrink, device_bandwidth=bandwidth) as timed:
        a.t() @ b
    assert timed.end.time == approx(seconds)


def test_causal_attention_and_its_backward():
    q = torch.ones(1, 1, 32, 32, device="sim:0", requires_grad=True)
    with clock(device_bandwidth=1e15) as timed:
        loss = scaled_dot_product_attention(q, q, q, is_causal=True).sum()
        forward = timed.mark(torch.accelerator.current_stream())
        loss.backward()
    assert (forward.time, timed.end.time) == approx((1, 3.5))


def test_the_host_runs_ahead_until_it_reads_a_result():
    x = on_device(3)
    with clock() as timed:
        x.zero_()
        launched = timed.mark()
        x[0].item()
        read = timed.mark()
    assert (launched.time, read.time) == approx((0, 3), abs=0.01)


@pytest.mark.parametrize(("prefetch", "seconds"), [(False, 4 * (1 + 2)), (True, 1 + 4 * 2)])
def test_prefetch_hides_all_copies_but_the_first(side, prefetch, seconds):
    weights, host, main = [on_device() for _ in range(4)], pinned(), torch.accelerator.current_stream()
    torch.accelerator.synchronize()
    with clock() as timed:
        for weight in weights:
            if not prefetch:
                side.wait_stream(main)
            main.wait_event(copy_on(side, weight, host))
            weight.neg_()
    assert timed.end.time == approx(seconds)
    assert timed.end.busy == approx({"device": 8, "up": 4, "ram": 1})


@pytest.mark.parametrize(("opposite", "seconds"), [(True, 1), (False, 2)])
def test_the_link_is_full_duplex(side, opposite, seconds):
    first, second = (on_device(), pinned()), (on_device(), pinned())
    torch.accelerator.synchronize()
    with clock() as timed:
        copy_on(side, *first)
        copy_on(torch.Stream("sim:0"), *(reversed(second) if opposite else second))
    assert timed.end.time == approx(seconds)


def test_a_pageable_copy_blocks_and_goes_at_one_threads_speed():
    host = torch.empty(UNIT // 4)
    with clock(core_bandwidth=UNIT) as timed:
        host.to("sim:0", non_blocking=True)
        returned = timed.mark()
    assert returned.time == approx(2)


def test_a_non_blocking_copy_converts_on_the_device():
    host, device = pinned(2), on_device().view(torch.bfloat16)
    with clock() as timed:
        device.copy_(host, non_blocking=True)
    assert (timed.end.busy["up"], timed.end.busy["device"]) == approx((2, 3))


@pytest.mark.parametrize(("threads", "seconds"), [(1, 6), (2, 3), (None, 3)])
def test_host_arithmetic_goes_by_its_threads_up_to_the_rams_bandwidth(threads, seconds):
    a, b = pinned(4), pinned(4)
    with clock() as timed:
        if threads:
            torch.set_num_threads(threads)
        a.view(2, -1).add_(b.view(2, -1))
    assert timed.end.time == approx(seconds)
    assert torch.get_num_threads() == 1


def test_a_result_on_the_host_is_written_to_ram():
    a, b = pinned(4), pinned(4)
    with clock() as timed:
        a + b
    assert timed.end.time == approx(3)


def test_fused_adam_moves_28_bytes_a_parameter():
    param = torch.zeros(UNIT, requires_grad=True)
    param.grad = torch.ones(UNIT)
    optimizer = torch.optim.AdamW([param], fused=True)
    optimizer.step()
    with clock() as timed:
        optimizer.step()
    assert timed.end.time * MACHINE.ram_bandwidth == approx(28 * UNIT, rel=1e-3)


def test_copies_and_arithmetic_share_the_rams_bandwidth(side):
    device, host, other = on_device(4), pinned(4), pinned(16)
    torch.accelerator.synchronize()
    with clock() as timed:
        copy_on(side, device, host)
        other.zero_()
    assert timed.end.time == approx((4 + 16) / 4)


@pytest.mark.parametrize(("workers", "first"), [(1, 2), (3, 6)])
def test_jobs_queue_for_workers_and_share_the_disk(workers, first):
    with clock() as timed, ThreadPoolExecutor(workers) as pool:
        jobs = [pool.submit(timed.on_disk, way, lambda: UNIT) for way in ("read", "written", "read")]
        submitted = timed.mark()
        assert jobs[0].result() == UNIT
        got = timed.mark()
    assert (submitted.time, got.time, timed.end.time) == approx((0, first, 6))
    assert (timed.end.busy["read"], timed.end.busy["written"]) == approx((4, 2))


def test_a_chain_through_a_stream_two_jobs_and_back(side):
    gradient, host = on_device(2), pinned(2)

    def update(arrived):
        arrived.synchronize()
        torch.set_num_threads(1)
        host.neg_()

    def upload(updated):
        updated.result()
        return copy_on(side, gradient, host)

    with clock() as timed, ThreadPoolExecutor(2) as pool:
        gradient.fill_(1)
        side.wait_stream(torch.accelerator.current_stream())
        uploaded = pool.submit(upload, pool.submit(update, copy_on(side, host, gradient)))
        uploaded.result().wait()
        gradient.neg_()
    assert timed.end.time == approx(2 + 2 + 2 + 2 + 4)
    assert gradient.tolist() == [1] * gradient.numel()
    assert timed.unseen_waits == 0


@pytest.mark.parametrize("real_delay", [0, 0.05])
def test_polls_are_answered_by_modelled_time_and_cost_none(side, real_delay):
    device, host, other = on_device(3), pinned(3), pinned(4)
    torch.accelerator.synchronize()
    seen = []
    with clock(ram_bandwidth=1e9, core_bandwidth=UNIT / 2) as timed, ThreadPoolExecutor(1) as pool:
        event = copy_on(side, device, host)
        job = pool.submit(timed.on_disk, "read", lambda: time.sleep(real_delay) or int(2.5 * UNIT))
        for _ in range(3):
            other.zero_()
            time.sleep(0.05 - real_delay)
            seen.append((event.query(), side.query(), job.done()))
    assert seen == [(False, False, False), (True, True, False), (True, True, True)]
    assert timed.end.time == approx(6)


def test_an_initializer_sets_its_threads_count_and_may_wait_for_a_job():
    def initialize():
        with ThreadPoolExecutor(1) as other:
            torch.set_num_threads(other.submit(int, 1).result())

    x = pinned(4)
    with clock() as timed, ThreadPoolExecutor(1, initializer=initialize) as pool:
        pool.submit(x.zero_).result()
        x.zero_()
    assert (timed.end.time, timed.unseen_waits) == approx((2 + 1, 0))


def test_a_bare_future_a_failure_and_a_cancellation():
    x, promise = pinned(4), Future()
    with clock() as timed, ThreadPoolExecutor(1) as pool:
        failed = pool.submit(lambda: int(promise.result(), x.zero_().dim()))
        cancelled = pool.submit(x.zero_)
        timed.on_disk("read", lambda: UNIT)
        assert cancelled.cancel()
        promise.set_result("no number")
        with pytest.raises(ValueError, match="base"):
            failed.result()
    assert timed.end.busy["ram"] == approx(1.25)
    assert timed.end.time == approx(2 + 1)


def test_a_wait_that_the_clock_cannot_see_is_counted_and_does_not_hang(monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", 0.1)
    signal = threading.Event()
    with clock() as timed, ThreadPoolExecutor(1) as pool:
        pool.submit(signal.set)
        signal.wait()
    assert timed.unseen_waits


def spin(seconds):
    start = time.thread_time()
    while time.thread_time() - start < seconds:
        pass


def test_python_counts_by_cpu_time_on_every_thread_and_runs_one_at_a_time():
    x = on_device().requires_grad_()
    x.register_hook(lambda _: spin(0.1))
    x.square().sum().backward()
    with clock(python=True, device_bandwidth=1e15) as timed, ThreadPoolExecutor(1) as pool:
        pool.submit(spin, 0.1)
        spin(0.1)
        time.sleep(0.3)
        x.square().sum().backward()
    assert 0.3 <= timed.end.time < 0.45


def test_the_simulators_own_arithmetic_is_not_counted():
    device, host = torch.ones(1024, 1024, device="sim:0"), torch.ones(1024, 1024)
    with clock(python=True) as timed:
        start = time.thread_time()
        for _ in range(3):
            device @ device, host @ host
        spent = time.thread_time() - start
    assert timed.end.busy["python"] < spent / 4
