"""Judge many scenarios in a process that may crash or hang, shrink those that fail, and sum up."""

import faulthandler
import gc
import multiprocessing
import os
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack

from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from tqdm import tqdm

from tests.faults import children
from tests.fuzz.comparing import PATHS, Verdict, judge
from tests.fuzz.drawing import draw, fair
from tests.fuzz.scenario import Scenario

_PATIENCE = 45  # Seconds after which a scenario counts as hung.


def _serve(connection, folder):
    os.chdir(folder)
    children.send_output_to("output")
    faulthandler.enable()
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a killed process would leak.
    gc.freeze()  # Or each collection would walk through all of torch and Lightning.
    while True:
        scenario = connection.recv()
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)
        verdict = judge(scenario)
        faulthandler.cancel_dump_traceback_later()
        left = _leftovers()
        if left and not (verdict.difference or verdict.refusal):
            verdict.difference = f"left {left} behind"
        connection.send((verdict, not left))


def _leftovers():
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("offload")]
    return threads + _get_current_function_mode_stack() + _get_current_dispatch_mode_stack()


class Judge(ExitStack):
    """Calls `judge` in another process, and starts a fresh one after a run that crashed or left something behind."""

    _connection = None

    def __call__(self, scenario: Scenario) -> Verdict:
        if self._connection is None:
            self._start()
        self._connection.send(scenario)
        try:
            verdict, is_tidy = self._connection.recv()
        except (EOFError, ConnectionError):
            is_tidy, code = False, children.exit_code(self._process)
            with open(f"{self._folder}/output") as output:
                verdict = Verdict(f"crashed or hung, with exit code {code}", details=output.read(), raised=True)
        if not is_tidy:
            self.close()
        return verdict

    def _start(self):
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self._connection, theirs = multiprocessing.Pipe()
        self.callback(setattr, self, "_connection", None)
        self.enter_context(self._connection)
        with theirs:
            self._process = self.enter_context(children.started(_serve, theirs, self._folder))


def shrink(scenario, verdict, judge, fair=fair):
    """Return the plainest scenario found that fails in the same manner, and its verdict."""
    tried, shrunk = {scenario}, True
    while shrunk:
        shrunk, position = False, 0
        # After a success the list has shifted by one, so the same position holds the next thing to try.
        while position < len(candidates := list(scenario.simpler())):
            candidate = fair(candidates[position])
            new = Verdict() if candidate in tried else judge(candidate)
            tried.add(candidate)
            if new.difference and new.raised == verdict.raised:
                scenario, verdict, shrunk = candidate, new, True
            else:
                position += 1
    return scenario, verdict


def run(seeds, without=(), shrinking=False):
    return compare({seed: fair(draw(seed).without(without)) for seed in seeds}, Judge(), fair, PATHS, shrinking)


def compare(scenarios, judge, fair, paths, shrinking=False, verbose=False):
    """Print each seed that differs, then the totals. Return the seeds that differ, and how many runs reached what."""
    differing, refused, reached = [], {}, Counter()
    with judge:
        for seed, scenario in scenarios.items():
            verdict = judge(scenario)
            reached.update(verdict.reached)
            if verdict.refusal:
                refused[seed] = verdict.refusal
            elif verdict.difference:
                differing.append(seed)
                if shrinking:
                    scenario, verdict = shrink(scenario, verdict, judge, fair)
                print(f"seed {seed}: {verdict.details if verbose else verdict.difference}\n{scenario}", flush=True)
    reached["compared"] = len(scenarios) - len(refused)
    print(f"{len(differing)} of {reached['compared']} seeds differ: {differing}")
    print(f"The stock Trainer refused {len(refused)} more: {refused if verbose else list(refused)}")
    print("Runs that took each path:", ", ".join(f"{name} {reached[name]}" for name in paths))
    return differing, reached
