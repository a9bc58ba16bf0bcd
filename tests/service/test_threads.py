import signal
import threading
from queue import SimpleQueue

from farm.threads import Lane, PatientLane, taking_signals


def test_a_lane_keeps_the_order_and_outlives_any_exception():
    done, errors = [], []
    lane = Lane("test", errors.append)
    for n in range(100):
        lane.run(lambda n=n: done.append(n) if n != 50 else exit(3))
    lane.close(finish=True)
    assert done == [n for n in range(100) if n != 50] and [e.code for e in errors] == [3]


def test_jobs_that_block_do_not_hold_up_a_patient_lane():
    go, done = threading.Event(), SimpleQueue()
    lane = PatientLane("test", done.put, most_threads=10, patience=0.01)
    for _ in range(3):
        lane.run(go.wait)
        lane.run(lambda: done.put("quick"))
    assert [done.get(timeout=60) for _ in range(3)] == ["quick"] * 3
    go.set()
    lane.close(finish=True)
    assert not [thread for thread in threading.enumerate() if thread.name == "farm-test"]


def test_a_thread_takes_signals_only_when_it_asks_to():
    def is_blocked():
        return signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])

    def job():
        seen.append(is_blocked())
        with taking_signals():
            seen.append(is_blocked())
        seen.append(is_blocked())

    seen = []
    lane = Lane("test", seen.append)
    lane.run(job)
    lane.close(finish=True)
    assert seen == [True, False, True]
