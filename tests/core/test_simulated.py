"""The real deciding code in a simulated pool: its figures, its promises, and that it can fail."""

import pytest

from benchmarks.simulator.faults import Scenario
from benchmarks.simulator.figures import MOST_BUNDLES, TASKS, simulate
from farm.core import sessions
from farm.core.work import Work
from farm.core.workers import Workers
from farm.loading.reuse import Reuse
from farm.protocol import Ack
from farm.service.recorder import Recorder
from farm.store.attempts import AttemptTables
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
        assert len(scenario.referee.results) == sum(a.count for a in scenario.world.arrays)


def assert_caught(words):
    with pytest.raises(AssertionError, match=words):
        for seed in range(400):
            Scenario(seed).run()


def test_acknowledging_before_the_commit_is_caught(monkeypatch):
    def commit(self, *arguments, real=Recorder.commit, **options):
        self.must_commit = False  # so that it is only done now and then
        real(self, *arguments, **options)

    monkeypatch.setattr(Recorder, "commit", commit)
    assert_caught("runs again|too soon|are reused")


def test_acknowledging_before_the_files_are_placed_is_caught(monkeypatch):
    def acknowledgement(worker, pace, real=sessions._acknowledgement):
        ack = real(worker, pace)
        return ack if worker.doubts else Ack(ack.heard, worker.link.heard, pace)

    monkeypatch.setattr(sessions, "_acknowledgement", acknowledgement)
    assert_caught("runs again")


def test_forgetting_loans_on_resuming_is_caught(monkeypatch):
    monkeypatch.setattr(AttemptTables, "take_loans", lambda *_: [])
    assert_caught("runs again")


def test_reusing_what_came_after_a_task_that_runs_again_is_caught(monkeypatch):
    monkeypatch.setattr(Reuse, "sift", lambda self, tasks, _, real=Reuse.sift: real(self, tasks, 0))
    assert_caught("are reused")


def test_cancelling_a_neighbour_is_caught(monkeypatch):
    def cancel(self, spans, reach, real=Workers.cancel):
        real(self, [(kind, range(span.start, span.stop + 1)) for kind, span in spans], reach)

    monkeypatch.setattr(Workers, "cancel", cancel)
    assert_caught("cancelled, unasked")


def test_giving_back_a_task_that_has_started_is_caught(monkeypatch):
    def report(self, now, real=Ledger.report):
        if self._recalled:
            self._returned += [(job.task, job.loan) for job in self.running.values()]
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
    monkeypatch.setattr(Work, "set_limit", lambda *_: None)
    assert_caught("over a limit")
