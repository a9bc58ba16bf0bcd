"""`TaskQueue` against a plain list."""

from random import Random

import pytest

from farm.core.ranges import RangeMap, TaskQueue


def contents(queue):
    return [task for part in queue.parts() for task in part]


@pytest.mark.parametrize("seed", range(30))
def test_a_queue_behaves_as_a_list(seed):
    random, queue, model = Random(seed), TaskQueue(), []
    starts = random.sample(range(0, 400_000, 4000), 100)
    for _ in range(80):
        action = random.choice(["range", "scattered", "take", "remove", "remove"])
        if action in ("range", "scattered"):
            start = starts.pop()
            tasks = range(start, start + random.choice([1, 20, 4000]))
            if action == "scattered":
                tasks = random.sample(tasks, len(tasks) // 2)
            queue.join(TaskQueue(tasks))
            model += tasks
        elif action == "take" and model:
            taken = list(queue.take(random.choice([1, 50, 5000])))
            assert taken and taken == model[: len(taken)]
            del model[: len(taken)]
        elif model:
            start = random.choice(model)
            span = range(start, start + random.choice([1, 1, 30, 9000]))
            removed = [task for found in queue.remove(span) for task in found]
            assert removed == [task for task in model if task in span]
            model = [task for task in model if task not in span]
        assert contents(queue) == model and len(queue) == len(model)


def test_taking_stops_before_a_rival():
    assert list(TaskQueue(range(100)).take(50, up_to=2)) == [0, 1, 2]
    assert list(TaskQueue([7, 8]).take(50, up_to=2)) == [7]


def test_many_removals_make_few_parts():
    queue = TaskQueue(range(10**8))
    for task in range(0, 20_000, 2):
        queue.remove(range(task, task + 1))
    assert len(queue) == 10**8 - 10_000 and len(list(queue.parts())) < 50


def test_a_range_map_finds_a_task_by_its_range():
    spans = RangeMap()
    spans.add(range(10, 20), "later")
    spans.add(range(5), "earlier")
    assert [spans.get(task) for task in (0, 5, 10, 20)] == ["earlier", None, "later", None]
    spans.discard(12)
    assert spans.values() == ["earlier"]
