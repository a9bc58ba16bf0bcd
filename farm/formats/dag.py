"""DAGMan files: the nodes of every level as tasks of one run.

A node's name, behind those of the splices and sub-DAGs around it, is the id to come after. Where
that is not one task or one array, it is a *junction*: an empty array that comes after the rest.
Junctions also keep N parents of M children from costing N times M.
"""

import hashlib
from collections.abc import Generator, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from ..task import InputError, Limits, Line, Task
from .dagfile import Dag, Node, refuse_rescue
from .job import ATTEMPT
from .macros import definitions
from .submit import Description, Submission
from .text import Text, statements

MAX_RETRIES = 1_000_000
MOST_LISTED_PARENTS = 8  # More than these, where they would be repeated, get a junction.

_UNCHANGING = definitions({"DAG_STATUS": "0", "FAILED_COUNT": "0"})


class _Scope(NamedTuple):
    """What a nested file has from those around it."""

    prefix: str = ""
    subdag: str = ""  # The part of the prefix that its own DAGMan would not know.
    after: tuple[str, ...] = ()  # For the nodes that have no parents.
    tries: int = 1
    priority: int = 0

    def stage(self, category: str) -> str:
        """A category that starts with + is shared with splices."""
        return f"category:{self.subdag if category[0] == '+' else self.prefix}{category}"


def read(text: Text) -> Iterator[Line]:
    refuse_rescue(text.path)
    dag = Dag(text)
    if not dag.nodes:
        raise InputError(f"{text.path}:1: there are no nodes. Add a JOB line.")
    workflow = _Workflow(text.path)
    yield from workflow.lines(dag, _Scope())
    yield from workflow.limits()
    yield from workflow.submission.pilot_options()


class _Workflow:
    def __init__(self, path: str) -> None:
        self.path, self.submission = path, Submission()
        self._junctions: set[str] = set()
        self._limits: dict[str, tuple[int, str, int]] = {}
        self._stages: set[str] = set()
        self._subdag_stages: dict[str, Node] = {}
        self._description = lru_cache(64)(_description)

    def lines(self, dag: Dag, scope: _Scope) -> Iterator[Line]:
        joined: dict[int, tuple[str, ...]] = {}  # By the identity of a PARENT line's tuple.
        for node in dag.nodes.values():
            after: list[str] = []
            for parents in node.parents:
                if id(parents) not in joined:
                    names = tuple(scope.prefix + parent for parent in parents)
                    joined[id(parents)] = yield from self._join(names, node)
                after += joined[id(parents)]
            # A node that is done waits for no parent, but its sub-DAG still starts when it may.
            names = scope.after if node.is_done or not after else tuple(dict.fromkeys(after))
            if node.inner:
                yield from self._nested(node, node.inner, scope, names)
            elif node.job:
                yield from self._jobs(node, node.job, scope, names)
            else:
                yield _junction(scope.prefix + node.name, names, node)
        # After those of its splices, which it overrides.
        self._limits |= {scope.stage(name): limit for name, limit in dag.limits.items()}

    def limits(self) -> Iterator[Line]:
        for stage, (count, file, number) in self._limits.items():
            if node := self._subdag_stages.get(stage):
                raise InputError(
                    f"{file}:{number}: MAXJOBS over the SUBDAG {node.name} is not supported. "
                    "Use SPLICE, and a category that starts with +."
                )
            if stage in self._stages:
                yield Line(file, number, Limits({stage: count}))

    def _join(self, names: tuple[str, ...], node: Node) -> Generator[Line, None, tuple[str, ...]]:
        if len(names) <= MOST_LISTED_PARENTS:
            return names
        name = "join:" + hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:16]
        if name not in self._junctions:
            self._junctions.add(name)
            yield _junction(name, names, node)
        return (name,)

    def _nested(
        self, node: Node, inner: Dag, scope: _Scope, after: tuple[str, ...]
    ) -> Iterator[Line]:
        name = scope.prefix + node.name
        if node.category:
            self._subdag_stages[scope.stage(node.category)] = node
        prefix = name + "+"
        after = yield from self._join(after, node)
        tries, priority = scope.tries * (node.retries + 1), scope.priority + node.priority
        subdag = scope.subdag if node.is_splice else prefix
        yield from self.lines(inner, _Scope(prefix, subdag, after, tries, priority))
        yield _junction(name, tuple(prefix + each for each in inner.nodes) or after, node)

    def _jobs(
        self, node: Node, job: str | Description, scope: _Scope, after: tuple[str, ...]
    ) -> Iterator[Line]:
        name = scope.prefix + node.name
        lines = self._submit(node, job, scope)
        first = list(islice(lines, 2))
        stage = scope.stage(node.category) if node.category else None
        if stage and first:
            self._stages.add(stage)
        if len(first) > 1:
            after = yield from self._join(after, node)
        ids: list[str] = []
        for _, _, task in chain(first, lines):
            assert isinstance(task, Task)
            ids.append(f"{name}.{len(ids)}" if len(first) > 1 else name)
            task.id, task.stage, task.after = ids[-1], stage, list(after) or None
            task.replace = bool(after)  # as when a node carries on with its parent's file
            yield Line(node.file, node.number, task)
        if len(first) != 1:
            yield _junction(name, tuple(ids) or after, node)

    def _submit(self, node: Node, job: str | Description, scope: _Scope) -> Iterator[Line]:
        own_name = (scope.prefix + node.name).removeprefix(scope.subdag)
        prepend = dict.fromkeys(("JOB", "NODE_NAME", "DAG_NODE_NAME"), own_name)
        prepend["RETRY"] = ATTEMPT if node.retries else "0"
        if priority := scope.priority + node.priority:
            prepend["priority"] = str(priority)
        append: dict[str, str] = {}
        for key, (value, is_appended) in node.variables.items():
            (append if is_appended else prepend)[key] = value
        try:
            for line in self.submission.lines(
                self._description(job) if isinstance(job, str) else job,
                f"{self.path} {scope.prefix}{node.name}",
                node.directory,
                _UNCHANGING + definitions(prepend),
                definitions(append),
            ):
                task = line.item
                assert isinstance(task, Task)
                others = scope.tries * ((task.retries or 0) + 1)
                if others > 1 and not task.literal and "{attempt}" in repr(task):
                    raise InputError(
                        f"{line.origin}: $(RETRY) together with max_retries or the RETRY of a "
                        "SUBDAG is not supported. Keep only the node's RETRY."
                    )
                task.retries = min(others * (node.retries + 1) - 1, MAX_RETRIES) or None
                yield line
        except InputError as error:
            raise InputError(f"{error} (Node {own_name}, {node.file}:{node.number}.)") from None


def _description(path: str) -> Description:
    with Text(path) as text:
        return Description(path, statements(text))


def _junction(name: str, after: tuple[str, ...], node: Node) -> Line:
    return Line(node.file, node.number, Task(["true"], id=name, count=0, after=list(after) or None))
