"""A run's store, loader and placer, with no loop, thread or worker."""

import os
import threading

from farm import Task
from farm.files.contents import Contents
from farm.files.digests import task_fingerprint
from farm.files.inputs import InputFinder
from farm.files.placing import Placer, Returned
from farm.files.uploads import Uploads
from farm.loading.loader import Loader
from farm.placeholders import member
from farm.protocol import OUTPUT, Outcome, Piece, pack
from farm.store.attempts import Attempt
from farm.store.database import open_scratch
from farm.store.directory import RunDirectory
from farm.store.rows import Wanted, task_id
from farm.store.store import Store
from farm.task import Line


class Run:
    def __init__(self, directory):
        self.directory, self.db = str(directory), open_scratch()
        self.files = RunDirectory(f"{directory}/run.farm")
        os.mkdir(self.files.path)
        self.start()

    def start(self, **options):
        """A new master. What the last one did not commit is gone."""
        self.db.drop_changes()
        self.store, stopped = Store(self.db), threading.Event()
        self.contents = Contents(self.store.files, self.files.path, stopped)
        self.loader = Loader(self.store, self.contents, self.directory, stopped, **options)
        self.notes = []
        self.placer = Placer(self.store, self.files, self.contents, self.directory, self._note)
        self._loan = self.store.first_loan

    def load(self, *tasks, **options):
        """Checks and stores a batch, and does not accept it."""
        lines = (Line("tasks", n, Task(**fields)) for n, fields in enumerate(tasks, 1))
        return self.loader.load(lines, **options)

    def add(self, *tasks, **options):
        """Returns the ids of the tasks that are to run."""
        self.loader.accept(batch := self.load(*tasks, **options))
        self.store.commit()
        numbers = [t for queue in batch.to_run.values() for part in queue.parts() for t in part]
        lines = self.store.lines.of(numbers)
        return [task_id(line.id, line.count, t) for t, line in zip(numbers, lines, strict=True)]

    def resume(self, *tasks, **options):
        self.start(**options)
        return self.add(*tasks)

    def ids(self):
        return [row.id for row in self.store.queries.results((), None, Wanted.ALL).rows]

    def succeed(self, *names, files=()):
        """Records a success for each, under a loan that is later than all before."""
        for name in names:
            line, (task,), _ = self.store.lines.find(name)
            finder = InputFinder(self.contents, self.directory)
            watched = finder.watched(member(line.spec, task - line.tasks.start))
            self._loan += 1
            fingerprint = task_fingerprint(line.content, watched)
            attempt = Attempt(task, "succeeded", self._loan, fingerprint, 1, 1, 0, 0, 0, 0, 0, None)
            attempt.files = pack(files) if files else None
            self.store.attempts.add_results([attempt])
        self.store.commit()

    def place(self, name, files=(), pieces=(), **outcome):
        """Places what an attempt of this task brought back: files by name, and other pieces."""
        line, (task,), _ = self.store.lines.find(name)
        pieces = [*(Piece(OUTPUT, n, False, data) for n, data in dict(files).items()), *pieces]
        self._loan += 1
        outcome = Outcome(task, self._loan, sandboxed=True, pieces=pieces)._replace(**outcome)
        upload = Uploads(self.files).take("session", outcome)
        fields = member(line.spec, task - line.tasks.start)
        (placed,) = self.placer.place_all([Returned(outcome, upload, name, fields)])
        return placed

    def _note(self, topic, text):
        self.notes.append(topic)
