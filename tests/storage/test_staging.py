"""The ring of device memory, with numbers in place of events."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_offload.storage.staging import ALIGNMENT, StagingBuffer
from lightning_offload.storage.tensors import flat_over

SIZE = 16 * ALIGNMENT


class Streams:
    device = torch.device("cpu")

    def __init__(self):
        self.now, self.waited = itertools.count().__next__, []
        self.kernels_wait = self.waited.append


ACTIONS = st.tuples(st.sampled_from(["take", "take", "give_back", "drop_tensor"]), st.integers(1, SIZE // 2))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(ACTIONS, min_size=10, max_size=60))
def test_leases_never_overlap_and_each_waits_for_the_last_user_of_its_bytes(actions):
    streams = Streams()
    buffer, leases, tensors, last_user = StagingBuffer(streams, SIZE), [], {}, {}
    for action, number in actions:
        if action == "take" and (lease := buffer.take(number)):
            assert lease.storage.nbytes() == number and lease.start % ALIGNMENT == 0 and lease.stop <= SIZE
            assert all(each.stop <= lease.start or lease.stop <= each.start for each in [*leases, *tensors])
            units = range(lease.start, lease.stop, ALIGNMENT)
            assert {last_user.get(unit, 0) for unit in units} <= set(lease.after)
            lease.after = [streams.now()]
            last_user |= dict.fromkeys(units, lease.after[0])
            leases.append(lease)
            tensors[lease] = flat_over(lease.storage).fill_(lease.start // ALIGNMENT)
        elif action == "take":
            assert leases or tensors
        elif action == "give_back" and leases:
            buffer.give_back(leases.pop(number % len(leases)))
        elif action == "drop_tensor" and tensors:
            del tensors[list(tensors)[number % len(tensors)]]
        assert all((tensors[each] == each.start // ALIGNMENT).all() for each in tensors)
    tensors.clear()
    for lease in leases:
        buffer.give_back(lease)
    assert buffer.take(SIZE) is not None


def test_memory_is_lent_in_turn():
    buffer, starts = StagingBuffer(Streams(), 3 * ALIGNMENT), []
    for _ in range(5):
        starts.append((lease := buffer.take(1)).start // ALIGNMENT)
        buffer.give_back(lease)
    assert starts == [0, 1, 2, 0, 1]


def test_what_does_not_fit_comes_from_torch_and_returns_there_after_its_copy():
    streams = Streams()
    buffer = StagingBuffer(streams, ALIGNMENT)
    inside, outside = buffer.demand(1), buffer.demand(1)
    assert (inside.start, outside.start, buffer.take(1)) == (0, None, None)
    inside.after, outside.after = ["inside"], ["outside"]
    buffer.give_back(outside)
    assert streams.waited == ["outside"]
    buffer.close()
    assert streams.waited == ["outside", "inside"]
