"""The scheduler and the ledger, wired together in memory."""

from farm.core import events, why
from farm.core.actions import Bundle, Poll, Submit
from farm.core.events import Pilot, Reach
from farm.core.ranges import TaskQueue
from farm.core.records import Gate, Kind, Lookup, Stage
from farm.core.scheduler import Scheduler
from farm.core.shapes import Sizes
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
    Put,
    Recipe,
    Room,
    Terms,
)
from workers.ledger import Ledger


class Bench:
    """Files are placed at once, unless `slow_disk`; other work outside the loop is only listed."""

    def __init__(self, bundle_seconds=600):
        self.scheduler = Scheduler(bundle_seconds, worker_timeout=120)
        self.handle, self.work = self.scheduler.handle, self.scheduler.work
        self.stages, self.ledgers, self.results, self.now = {}, {}, {}, 0.0
        self.slow_disk = False
        self.placing, self.writing, self.lookups, self.orders = [], [], [], []

    def add(self, tasks, stage=None, after=None, **fields):
        stage = self.stages.setdefault(stage, Stage(stage))
        kind = Kind(stage, Gate() if after else None, **fields)
        self.handle(events.StageGrew(stage, len(tasks)))
        if after:
            self.handle(events.GateMade(kind.gate, [self.stages[after]], []))
        self.handle(events.TasksAdded(kind, TaskQueue(tasks)))
        self.settle()
        return kind

    def open_group(self, name="pool", most=50, most_queued=10, **sizes):
        opened = events.GroupOpened(
            name, Sizes(**sizes), most, most_queued, 5, False, ["10.0.0.1:9"]
        )
        self.handle(opened)
        self.settle()
        self.answer(Poll, events.PilotsPolled(name, {}, {}))

    def answer(self, kind, event):
        """Answers the oldest order, which must be of this kind, and returns it."""
        order = self.orders.pop(0)
        assert isinstance(order, kind)
        self.handle(event)
        self.settle()
        return order

    def join(self, name, cpus=1, seconds_left=None, host=None, pilot="", group=""):
        room = Room(cpus, 100, 0)
        hello = Hello(VERSION, name, host or name, 0, pilot, room, seconds_left, (), group)
        ledger = self.ledgers[name] = Ledger(hello, 120, self.now)
        self.deliver(name, ledger.greet(self.now))
        self.settle()
        return ledger

    def deliver(self, name, frame):
        self.handle(events.FrameReceived(name, frame))

    def settle(self):
        while True:
            actions = self.scheduler.decide()
            self.results.update((e.outcome.task, e.outcome.failure or "ok") for e in actions.ended)
            for tasks, _, reason in actions.closed:
                self.results.update(dict.fromkeys(tasks[:1000], reason))
            self.placing += actions.place
            self.writing += actions.write
            self.lookups += actions.look_up
            self.orders += actions.pilots
            for name, frame in actions.frames:
                if name in self.ledgers:
                    messages = [lend(m) if isinstance(m, Bundle) else m for m in frame.messages]
                    self.ledgers[name].receive(frame._replace(messages=messages), self.now)
            for ledger in self.ledgers.values():
                while ledger.start(self.now, bool):
                    pass
            due = {name: led for name, led in self.ledgers.items() if led.due <= self.now + 1}
            for name, ledger in due.items():
                self.deliver(name, ledger.report(self.now))
            if self.placing and not self.slow_disk:
                self.place()
            elif not due:
                return

    def place(self):
        accepted = self.placing.pop(0)
        self.handle(events.FilesPlaced(accepted, accepted.outcomes))

    def finish(self, ledger, reason=None, seconds=10.0):
        job = next(iter(ledger.running.values()))
        failure = reason and Failure(Cause.EXIT, reason)
        ledger.vacate(job)
        ledger.finish([(job, Outcome(job.task, job.loan, failure, seconds=seconds))], self.now)
        self.settle()
        return job.task

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.handle(events.TimePassed(self.now))
            self.settle()

    def reasons(self):
        return {r.reason: r for r in why.explain(self.scheduler)}


def lend(bundle):
    lots = [Lot(terms, Recipe(), tasks, tasks) for terms, tasks in bundle.lots]
    return Lend(bundle.number, bundle.worker.low, lots)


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
    bench.add([99], "next", after="first")
    worker = bench.join("a")
    assert [bench.finish(worker) for _ in range(4)] == [0, 1, 99, 2]


def test_a_limit_is_kept_and_used_beside_a_long_backlog():
    bench = Bench()
    bench.handle(events.LimitSet("few", 2))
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
    bench.add([0, 1], "both")
    gone = bench.join("a", cpus=2)
    del bench.ledgers["a"]
    bench.wait(125)
    bench.handle(events.LimitSet("both", 1))
    other = bench.join("b")
    bench.handle(events.LimitSet("both", 9))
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
    bench.handle(events.TimePassed(10_000))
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
    bench.handle(events.LimitSet("few", 4))
    bench.open_group(slots=2)
    assert not bench.orders
    bench.add(range(1000), "few")
    assert bench.answer(Submit, events.PilotsSubmitted("pool", ["0", "1"])).pilots == 2
    bench.add(range(1000, 2000))
    bench.wait(1)
    assert bench.answer(Submit, events.PilotsSubmitted("pool", list("23456789"))).pilots == 8
    bench.wait(4)
    found = {"0": Pilot("held", "no such image")} | dict.fromkeys("123456789", Pilot("running"))
    bench.answer(Poll, events.PilotsPolled("pool", found, {}))
    removal, submission = bench.orders
    assert (removal.pilot, submission.pilots) == ("0", 10)
    reasons = bench.reasons()
    assert "no such image" in reasons["pilots_held"].text
    assert "10.0.0.1:9" in reasons["pilots_not_connected"].text


def test_a_pilot_leaves_after_five_idle_minutes():
    bench = Bench()
    bench.open_group()
    pilot, by_hand = bench.join("a", pilot="1.0", group="pool"), bench.join("b")
    for seconds, leaves in (295, False), (10, True):
        bench.wait(seconds)
        bench.answer(Poll, events.PilotsPolled("pool", {"1.0": Pilot("running")}, {}))
        assert (pilot.told_to_leave, by_hand.told_to_leave) == (leaves, False)


def test_each_group_is_asked_only_for_what_its_pilots_can_run():
    bench = Bench()
    bench.open_group("small", slots=1)
    bench.open_group("large", slots=4)
    bench.add([0], need=Room(4, 0, 0))
    bench.add([1], need=Room(8, 0, 0))
    assert [(order.group, order.pilots) for order in bench.orders] == [("large", 1)]
    assert list(bench.results) == [1] and "larger than any worker" in bench.results[1]


def test_a_result_is_neither_done_nor_acknowledged_until_its_files_are_placed():
    bench = Bench()
    bench.slow_disk = True
    bench.add([0], "first", has_files=True)
    bench.add([1])
    bench.add([2], after="first")
    worker = bench.join("a")
    assert [bench.finish(worker), bench.finish(worker)] == [0, 1]
    assert (list(bench.results), list(worker.held)) == ([1], [0, 1])
    bench.deliver("a", worker.greet(bench.now))
    bench.settle()
    assert list(worker.held) == [0] and bench.reasons()["placing"].many == 1
    bench.place()
    bench.settle()
    assert (list(bench.results), list(worker.held)) == ([1, 0], [2])


def test_an_upload_is_heard_only_once_it_is_written():
    bench = Bench()
    bench.add([0])
    worker = bench.join("a")
    bench.deliver("a", worker.stamp([Put(0, worker.held[0].loan, [])], bench.now))
    bench.settle()
    assert worker.in_flight == 1
    (write,) = bench.writing
    bench.handle(events.UploadWritten(write.worker, write.link))
    bench.settle()
    assert worker.in_flight == 0


def test_a_slow_lookup_holds_up_only_its_own_tasks():
    bench = Bench()
    late = bench.add(range(10), lookup=Lookup.BY_MEMBER)
    bench.add([50])
    worker = bench.join("a")
    assert list(worker.held) == [50] and bench.reasons()["hashing"].many == 10
    bench.handle(events.CancelAsked([(late, range(1))], Reach.WAITING))
    bench.handle(events.InputsFound(late, has_files=True))
    assert [bench.finish(worker), bench.finish(worker)] == [50, 1]


def test_of_two_attempts_the_first_outcome_counts_and_the_other_is_ended():
    bench = Bench()
    kind = bench.add([0])
    slow, quick = bench.join("a"), bench.join("b")
    bench.scheduler.lender.grant(bench.scheduler.pool.workers["b"], kind, [0], kind.rank)
    bench.settle()
    assert list(slow.running) == list(quick.running) == [0]
    bench.finish(quick)
    assert [job.task for job in slow.to_kill] == [0]
    bench.finish(slow, "too late")
    assert bench.results == {0: "ok"} and not bench.work.pending and not bench.work.loans


def test_cancelling_all_of_a_huge_array_asks_back_only_what_is_lent():
    bench = Bench()
    kind = bench.add(range(10**8))
    worker = bench.join("a")
    bench.handle(events.CancelAsked([(kind, range(5, 6))], Reach.RUNNING))
    assert bench.reasons()["busy"].many == 10**8 - 2
    bench.handle(events.CancelAsked([(kind, range(10**8))], Reach.UNSTARTED))
    bench.settle()
    assert bench.work.pending == 1 and list(worker.held) == [0]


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
