"""The scheduler and the ledger, wired together in memory."""

from farm.core import why
from farm.core.pilots import Fleet, Pilot
from farm.core.records import Gate, Kind
from farm.core.scheduler import Scheduler
from farm.protocol import (
    VERSION,
    Bye,
    Cancel,
    Cause,
    Failure,
    Frame,
    Hello,
    Lend,
    Lot,
    Outcome,
    Recipe,
    Room,
    Terms,
)
from workers.ledger import Ledger


class Bench:
    def __init__(self, bundle_seconds=600):
        self.scheduler = Scheduler(bundle_seconds, worker_timeout=120)
        self.work = self.scheduler.work
        self.ledgers, self.results, self.now = {}, {}, 0.0

    def add(self, tasks, stage=None, **fields):
        self.work.add(Kind(self.work.stage(stage), **fields), tasks)
        self.settle()

    def join(self, name, cpus=1, seconds_left=None, host=None, pilot=""):
        room = Room(cpus, 100, 0)
        hello = Hello(VERSION, name, host or name, 0, pilot, room, seconds_left, ())
        ledger = self.ledgers[name] = Ledger(hello, 120, self.now)
        self.deliver(name, ledger.greet(self.now))
        self.settle()
        return ledger

    def deliver(self, name, frame):
        if worker := self.scheduler.admit(name, frame):
            for message in frame.messages:
                self.scheduler.handle(worker, message)

    def settle(self):
        while True:
            actions = self.scheduler.decide()
            self.results.update((o.task, o.failure or "ok") for _, o, _ in actions.ended)
            self.results.update((t, why) for tasks, _, why in actions.closed for t in tasks)
            for worker, (loan, lots) in actions.lent.items():
                alike = [Lot(terms, Recipe(), tasks, tasks) for terms, tasks in lots]
                self.scheduler.pool.send(worker, Lend(loan, worker.low, alike))
            for name, frame in self.scheduler.frames():
                if name in self.ledgers:
                    self.ledgers[name].receive(frame, self.now)
            for ledger in self.ledgers.values():
                while ledger.start(self.now, bool):
                    pass
            due = {name: led for name, led in self.ledgers.items() if led.due <= self.now + 1}
            if not due:
                return
            for name, ledger in due.items():
                self.deliver(name, ledger.report(self.now))

    def finish(self, ledger, reason=None, seconds=10.0):
        job = next(iter(ledger.running.values()))
        ledger.vacate(job)
        ledger.finish(
            [
                (
                    job,
                    Outcome(
                        job.task, job.loan, reason and Failure(Cause.EXIT, reason), seconds=seconds
                    ),
                )
            ],
            self.now,
        )
        self.settle()
        return job.task

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.scheduler.tick(self.now)
            self.settle()

    def reasons(self, fleet=None):
        return {r.reason: r for r in why.explain(self.scheduler, fleet, ["10.0.0.1:9"])}


def test_bundles_start_small_and_then_last_the_bundle_time():
    bench = Bench()
    bench.add(range(1000))
    worker = bench.join("a")
    assert len(worker.held) == 2
    bench.finish(worker)
    assert len(worker.held) == 1 + 60


def test_a_bundle_is_bounded_by_bytes_and_by_walltime():
    for fields, seconds_left, most in ({"size": 1 << 20}, None, 9), ({}, 105, 10):
        bench = Bench()
        bench.add(range(1000), **fields)
        worker = bench.join("a", seconds_left=seconds_left)
        bench.finish(worker)
        assert len(worker.held) == most


def test_an_idle_worker_gets_half_of_the_longest_backlog():
    bench = Bench()
    bench.add(range(42))
    first = bench.join("a")
    bench.finish(first)
    second = bench.join("b")
    assert (len(first.held), len(second.held)) == (21, 20)
    assert first.held.keys().isdisjoint(second.held)


def test_a_higher_priority_goes_ahead_of_a_bundle_already_lent():
    bench = Bench()
    bench.add(range(100))
    worker = bench.join("a")
    bench.finish(worker)
    bench.add(range(500, 505), priority=1)
    assert [bench.finish(worker) for _ in range(7)] == [1, 500, 501, 502, 503, 504, 2]


def test_a_large_task_is_not_starved_by_small_ones():
    bench = Bench()
    bench.add(range(4))
    bench.add([4], need=Room(4, 0, 0))
    bench.add(range(5, 100))
    worker = bench.join("a", cpus=4)
    assert [bench.finish(worker) for _ in range(5)] == [0, 1, 2, 3, 4]


def test_among_equals_the_newly_ready_go_first():
    bench = Bench()
    bench.add([0], "first")
    bench.add(range(1, 50))
    gate = Gate()
    bench.work.add(Kind(bench.work.stage("next"), gate), [99])
    bench.work.arm(gate, [bench.work.stage("first")], [])
    worker = bench.join("a")
    assert [bench.finish(worker) for _ in range(4)] == [0, 1, 99, 2]


def test_a_limit_is_kept_and_used_beside_a_long_backlog():
    bench = Bench()
    bench.work.set_limit("few", 2)
    bench.add(range(1000, 1030), "few")
    bench.add(range(1000))
    workers = [bench.join(name, cpus=4) for name in "ab"]
    for _ in range(100):
        for worker in workers:
            bench.finish(worker)
            assert sum(task >= 1000 for w in workers for task in w.running) <= 2
    assert bench.results.keys() >= set(range(1000, 1030))


def test_a_late_result_counts_only_if_the_task_was_not_lent_again():
    bench = Bench()
    bench.add([0, 1])
    gone = bench.join("a", cpus=2)
    del bench.ledgers["a"]
    bench.wait(125)
    bench.work.set_limit(None, 1)
    other = bench.join("b")
    bench.work.stage(None).limit = None
    for job in list(gone.running.values()):
        gone.vacate(job)
        gone.finish([(job, Outcome(job.task, job.loan))], bench.now)
    bench.ledgers["a"] = gone
    bench.deliver("a", gone.greet(bench.now))
    bench.settle()
    assert bench.results == {1: "ok"}
    assert list(other.running) == [0] and not gone.held


def test_silence_is_counted_only_while_the_loop_runs():
    bench = Bench()
    bench.join("a")
    bench.scheduler.tick(10_000)
    assert not bench.scheduler.decide().left


def test_a_bad_host_stays_benched_and_its_failures_cost_nothing():
    bench = Bench()
    bench.add(range(20))
    good, bad = bench.join("good"), bench.join("bad", host="broken")
    bench.finish(good)
    for _ in range(3):
        bench.finish(bad, "exit code 1")
    assert bench.reasons()["judging"].many >= 2
    while bench.work.pending:
        bench.finish(good)
        while bad.running:
            bench.finish(bad, "exit code 1")
    assert set(bench.results.values()) == {"ok"}
    bench.join("again", host="broken")
    assert bench.reasons()["benched"].many == 2


def test_failures_stand_where_no_worker_does_better():
    bench = Bench()
    bench.add(range(20))
    workers = bench.join("a"), bench.join("b")
    ran = []
    while bench.work.pending:
        ran += [bench.finish(worker, "exit code 1") for worker in workers if worker.running]
    assert sorted(ran) == list(range(20))


def test_a_task_twice_cut_off_by_the_walltime_fails():
    bench = Bench()
    bench.add([0])
    for name in "ab":
        for frame in bench.join(name).farewell(Bye("its walltime ran out", cut=[0]), bench.now):
            bench.deliver(name, frame)
        del bench.ledgers[name]
        bench.settle()
    assert "walltime" in bench.results[0]


def test_pilots_follow_the_work_that_is_ready():
    bench = Bench()
    fleet, room = Fleet(bench.scheduler, most=50, most_queued=10, local=False), Room(2, 100, 0)
    assert fleet.shortfall(room) == 0
    bench.work.set_limit("few", 4)
    bench.add(range(1000), "few")
    assert fleet.shortfall(room) == 2
    bench.add(range(1000, 2000))
    assert fleet.shortfall(room) == 10
    fleet.submitted(map(str, range(10)))
    assert fleet.shortfall(room) == 0
    fleet.polled(
        {"0": Pilot("held", "no such image")} | {str(n): Pilot("running") for n in range(1, 10)}
    )
    assert fleet.shortfall(room) == 10
    reasons = bench.reasons(fleet)
    assert "no such image" in reasons["pilots_held"].text
    assert "10.0.0.1:9" in reasons["pilots_not_connected"].text


def test_a_pilot_leaves_after_five_idle_minutes():
    bench = Bench()
    fleet = Fleet(bench.scheduler, most=1, most_queued=1, local=False)
    pilot, by_hand = bench.join("a", pilot="1.0"), bench.join("b")
    for seconds, leaves in (295, False), (10, True):
        bench.wait(seconds)
        fleet.dismiss_idle()
        bench.settle()
        assert (pilot.told_to_leave, by_hand.told_to_leave) == (leaves, False)


def test_a_cancelled_call_is_killed_when_its_train_reaches_it():
    ledger = Bench().join("w")
    terms = Terms(0, Room(1, 0, 0), 0.001, 0, False, 0)
    lend = Lend(1, 0, [Lot(terms, Recipe(), [1, 2, 3], "abc")])
    ledger.receive(Frame(1, ledger.link.heard + 1, [lend]), 0)
    first = ledger.start(0, bool)
    second, _ = ledger.follow(first, 2)
    ledger.receive(Frame(1, ledger.link.heard + 1, [Cancel([2], kill=True)]), 0)
    ledger.pass_on(first, second)
    assert ledger.to_kill == [second]
