"""A task's number, which comes from its line and its index.

So an array is a range, and keeps its numbers when its count changes. Outside the store, all that
is known of numbers is that a line's are consecutive.
"""

STRIDE = 1_000_000_001  # odd, so that the numbers of single tasks spread well in a dict


def tasks_of(line: int, count: int | None) -> range:
    return range(line * STRIDE, line * STRIDE + (1 if count is None else count))
