import ctypes
import threading

import psutil
import pytest
import torch

from lightning_offload.storage import heap

SIZE = 96 << 20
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


@pytest.mark.skipif(heap._glibc is None, reason="this allocator is left alone")
def test_freed_pages_are_kept_until_they_are_trimmed():
    def left_by_a_large_tensor():
        heap.trim_heap()
        before = psutil.Process().memory_info().rss
        torch.ones(SIZE, dtype=torch.uint8)
        return psutil.Process().memory_info().rss - before

    with heap.keeping_free_pages():
        assert left_by_a_large_tensor() > SIZE // 2
        held = psutil.Process().memory_info().rss
        heap.trim_heap()
        assert psutil.Process().memory_info().rss < held - SIZE // 2
