from dataclasses import replace

import pytest

from lightning_offload import plan
from lightning_offload.integrations.common import announcer
from tests.models import stack

IN_RAM, ON_DISK = (plan(stack(width=64), home, {"cpu": "8GiB"}) for home in ("auto", "disk"))


@pytest.fixture
def told(monkeypatch):
    lines = []
    monkeypatch.setattr(announcer, "rank_zero_info", lines.append)
    return lines


def test_a_fit_tells_its_plan_then_the_time_of_a_step_then_large_changes(told, monkeypatch):
    ends = iter([9.0, 15.0, 19.0, 22.0, 30.0, 32.5])  # The fifth step included a validation.
    monkeypatch.setattr(announcer.time, "perf_counter", lambda: next(ends, 99.0))
    voice = announcer.Announcer(training=True)
    for each in (ON_DISK, IN_RAM, *[ON_DISK] * 6, replace(ON_DISK), IN_RAM):
        voice.planned(each)
        voice.stepped()
    first, settled, changed = told
    assert first.startswith("Offloading plan") and "on disk" in first and len(first.splitlines()) == 2
    assert settled.endswith("on disk. Expect 2.5 s a step.")
    assert changed.startswith("The plan has changed") and "disk" not in changed and "\n" not in changed


@pytest.mark.parametrize(("training", "made", "lines"), [(True, IN_RAM, 1), (False, IN_RAM, 0), (False, ON_DISK, 1)])
def test_other_runs_take_one_line_at_most(told, training, made, lines):
    voice = announcer.Announcer(training)
    for _ in range(8):
        voice.planned(made)
        if training:
            voice.stepped()
    assert len("\n".join(told).splitlines()) == lines
