import psutil
import pytest
import torch

from lightning_offload.storage import heap

SIZE = 96 << 20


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
