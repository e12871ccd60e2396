from types import SimpleNamespace

import psutil
import pytest
import torch

from lightning_offload.planning import budgets

V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 300\nshmem 100\nactive_file 100\ninactive_file 200\n",
}
# As in a container: the group's own path is not mounted.
V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(("files", "expected"), [(V2, [600]), (V1, [600]), ({}, [])])
def test_page_cache_counts_as_free_under_a_limit(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(budgets.cgroup_headroom(tmp_path)) == expected


def test_a_budget_is_what_is_held_plus_a_share_of_what_is_free(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (1000, 5000))
    monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda device: 50)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=70))
    monkeypatch.setattr(budgets, "cgroup_headroom", lambda: [2000])
    assert budgets.default_budgets([1], local_ranks=2) == {1: 950, "cpu": 970}
