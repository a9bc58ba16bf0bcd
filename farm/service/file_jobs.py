"""Does the work on files that the core asks for outside the loop, and posts what comes of it."""

from collections.abc import Callable, Sequence
from functools import partial

from ..core.actions import Actions, LookUp, Serve, Write
from ..core.events import ChunksRead, FilesPlaced, InputsFound, UploadWritten
from ..core.records import Accepted, Worker
from ..files.contents import Contents
from ..files.placing import Placed, Placer, Returned
from ..files.serving import Allowed, serve
from ..files.uploads import Uploads
from ..loading.late_inputs import LateInputs
from ..protocol import Entry
from ..store.rows import task_id
from ..task import RunError
from .background import COPYING, LOOKUPS, SERVING, UPLOADS, Background
from .descriptions import Description, Descriptions
from .live import Totals
from .mailbox import Mailbox

LARGE_BYTES = 8 << 20  # an attempt that brings back more may take long to place
_SETUP = 0  # in place of a task, where a worker asks for the inputs of its setup


class FileJobs:
    def __init__(
        self,
        background: Background,
        mailbox: Mailbox,
        descriptions: Descriptions,
        *,
        contents: Contents,
        uploads: Uploads,
        placer: Placer,
        late_inputs: Callable[[], LateInputs],
        setup_files: Callable[[Worker], Sequence[Entry]],
        placed: dict[tuple[int, int], Placed],
        totals: Totals,
    ) -> None:
        """What is to be recorded of an attempt is put in `placed`, by task and loan."""
        self._background, self._mailbox = background, mailbox
        self._described = descriptions.by_attempt
        self._contents, self._uploads, self._placer = contents, uploads, placer
        self._new_late_inputs, self._setup_files = late_inputs, setup_files
        self._placed, self._totals = placed, totals
        self._late_inputs: LateInputs | None = None
        self._wave = 0

    def forget_inputs(self) -> None:
        """New tasks must see files as they are now, also if their gate opened long ago."""
        self._late_inputs = None

    def start(self, actions: Actions) -> None:
        run = self._background.run
        for look_up in actions.look_up:
            run(LOOKUPS, partial(self._look_up, self._late_inputs_for(look_up), look_up))
        for order in actions.serve:
            run(SERVING, partial(self._serve, order, self._allowed(order)))
        for write in actions.write:
            run(UPLOADS, partial(self._write, write))
        if actions.place:
            described = [(a, [self._described[o[:2]] for o in a.outcomes]) for a in actions.place]
            run(UPLOADS, partial(self._gather, described))
        for link in actions.ended_sessions:
            run(UPLOADS, partial(self._uploads.discard, link))

    def _late_inputs_for(self, look_up: LookUp) -> LateInputs:
        """What was seen holds until another gate opens, whose tasks may have changed it."""
        wave = look_up.kind.gate.wave if look_up.kind.gate else 0
        if self._late_inputs is None or wave > self._wave:
            self._late_inputs, self._wave = self._new_late_inputs(), max(wave, self._wave)
        return self._late_inputs

    def _allowed(self, order: Serve) -> dict[int, Allowed]:
        allowed = {_SETUP: Allowed(self._setup_files(order.worker))}
        for task in {task for task, _, _ in order.fetch.wants}:
            if loan := order.worker.held.get(task):
                description = self._described[task, loan.number]
                allowed[task] = Allowed(description.recipe.files, description.blobs or {})
        return allowed

    # The rest runs outside the loop.

    def _look_up(self, late_inputs: LateInputs, look_up: LookUp) -> None:
        has_files = late_inputs.look_up(look_up.tasks, look_up.kind.lookup)
        self._mailbox.post([InputsFound(look_up.kind, has_files)])

    def _serve(self, order: Serve, allowed: dict[int, Allowed]) -> None:
        try:
            chunks = serve(self._contents, order.fetch, allowed)
        except RunError as error:
            self._mailbox.stop_with(error)
            return
        self._totals.staged_bytes += sum(len(data or b"") for _, _, data, _ in chunks.chunks)
        self._mailbox.post([ChunksRead(order.worker, order.link, chunks)])

    def _write(self, write: Write) -> None:
        self._uploads.write(write.link, *write.put)
        self._mailbox.post([UploadWritten(write.worker, write.link)])

    def _gather(self, all_accepted: list[tuple[Accepted, list[Description]]]) -> None:
        for accepted, descriptions in all_accepted:
            small = []
            for outcome, description in zip(accepted.outcomes, descriptions, strict=True):
                line = description.line
                returned = Returned(
                    outcome,
                    self._uploads.take(accepted.link, outcome),
                    task_id(line.id, line.count, outcome.task),
                    description.task,
                    description.recipe.files if description.is_stored else (),
                    description.is_stored,
                )
                if returned.upload.size > LARGE_BYTES:
                    self._background.run(COPYING, partial(self._place, accepted, [returned]))
                else:
                    small.append(returned)
            self._place(accepted, small)

    def _place(self, accepted: Accepted, attempts: list[Returned]) -> None:
        all_placed = self._placer.place_all(attempts)
        self._placed.update((placed.outcome[:2], placed) for placed in all_placed)
        self._mailbox.post([FilesPlaced(accepted, [placed.outcome for placed in all_placed])])
