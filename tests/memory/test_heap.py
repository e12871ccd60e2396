import ctypes
import threading

import pytest

from lightning_offload.memory import heap

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


@pytest.mark.skipif(heap._thread_cache_bins() is None, reason="this allocator is left alone")
def test_the_caches_go_off_and_on_again_beside_busy_threads():
    def churn():
        for _ in range(20):
            for block in [libc.malloc(size) for size in range(16, 1000, 8)]:
                libc.free(ctypes.c_void_p(block))

    for _ in range(50):
        threads = [threading.Thread(target=churn) for _ in range(2)]
        threads[0].start()
        with heap.merging_free_blocks(), heap.merging_free_blocks():
            assert heap._thread_cache_bins().value == 0
            threads[1].start()
            churn()
        for thread in threads:
            thread.join()
        assert heap._thread_cache_bins().value == 64
