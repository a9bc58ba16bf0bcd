"""The real deciding code in a simulated pool: its figures, its promises, and that it can fail."""

import pytest

from benchmarks.simulator.faults import Scenario
from benchmarks.simulator.figures import MOST_BUNDLES, TASKS, simulate
from benchmarks.simulator.master import SimulatedMaster
from farm.core.records import Stage
from workers.ledger import Ledger


@pytest.mark.parametrize("workers", MOST_BUNDLES)
def test_few_bundles_are_as_efficient_as_one_task_at_a_time(workers):
    run = simulate(TASKS, workers)
    assert run.of_ideal >= 0.98
    assert run.bundles <= MOST_BUNDLES[workers]
    if workers == 20:
        assert 8 * 60 <= run.median_bundle_seconds <= 12 * 60


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_promises_hold_under_faults(first):
    for seed in range(first, first + 100):
        print("seed", seed)
        scenario = Scenario(seed)
        scenario.run()
        assert len(scenario.master.results) == sum(a.count for a in scenario.world.arrays)


def assert_caught(words, master_type=SimulatedMaster):
    with pytest.raises(AssertionError, match=words):
        for seed in range(400):
            Scenario(seed, master_type).run()


def test_acknowledging_before_the_commit_is_caught():
    class Hasty(SimulatedMaster):
        """Commits each step's actions at the next step, so a crash loses the last."""

        unsaved = None

        def commit(self, actions):
            if self.unsaved and self.unsaved[0] == self.starts:
                super().commit(self.unsaved[1])
            self.unsaved = self.starts, actions
            if self.finished or actions.left or actions.tried or actions.closed:
                super().commit(actions)
                self.unsaved = None
            for _, outcome, _ in actions.ended:  # so that only a lost commit is objected to
                if outcome.failure is None:
                    self.world.observer.succeeded.add(outcome.task)

    assert_caught("runs again|too soon", Hasty)


def test_giving_back_a_task_that_has_started_is_caught(monkeypatch):
    def report(self, now, real=Ledger.report):
        if self._recalled:
            self._returned += [job[:2] for job in self.running.values()]
        return real(self, now)

    monkeypatch.setattr(Ledger, "report", report)
    assert_caught("runs again")


def test_starting_tasks_after_a_long_silence_is_caught(monkeypatch):
    def start(self, now, is_staged, real=Ledger.start):
        self._acked_at = now
        return real(self, now, is_staged)

    monkeypatch.setattr(Ledger, "start", start)
    assert_caught("written off|runs again")


def test_ignoring_a_limit_is_caught(monkeypatch):
    monkeypatch.setattr(Stage, "lent", property(lambda _: 0, lambda *_: None))
    assert_caught("over a limit")
