"""Turns a run's ledger entries into its views. A failure here never fails or stalls the run."""

import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Iterator

from prefect.context import FlowRunContext
from prefect.logging.loggers import flow_run_logger, get_logger

from prefect_hpcdask.core.ledger import Entry
from prefect_hpcdask.report.log_lines import LogLines
from prefect_hpcdask.report.story import Story
from prefect_hpcdask.report.uploads import Artifact, Uploads

TICK = 0.5


class Reporter:
    def __init__(self, tag: str) -> None:
        context = FlowRunContext.get()
        run = context.flow_run if context else None
        self._logger = (
            flow_run_logger(run, context.flow) if context and run else get_logger("hpcdask")
        )
        self._uploads = run and Uploads(run.id, {"tag": tag}, lambda error: None)
        self._story = Story()
        self._lines = LogLines(self._story, time.time())
        self._entries: deque[Entry] = deque()
        self._closing = threading.Event()
        self._deadline = 0.0
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run,), daemon=True
        )
        self._thread.start()

    def record(self, entry: Entry) -> None:
        self._entries.append(entry)

    def close(self, timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
        self._closing.set()
        self._thread.join(timeout)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._logger.warning("Reporting failed.", exc_info=True)

    def _run(self) -> None:
        final = False
        told: deque[str] = deque(maxlen=200)
        while not final:
            final = self._closing.wait(TICK)
            while self._entries:
                entry = self._entries.popleft()
                with self._guarded():
                    self._lines.add(entry, self._story.add(entry))
            with self._guarded():
                for level, line in self._lines.due(self._story.now, final):
                    self._logger.log(level, line)
                    told.append(f"    {line}")
        if self._uploads:
            self._uploads.put(Artifact("report", "markdown", "hpcdask-report", "", "\n".join(told)))
            self._uploads.close(self._deadline - time.monotonic())
