"""A one-line progress bar, when the flow runs on a terminal."""

import logging
import os
import sys
import threading
from typing import TextIO

from prefect_hpcdask.report import status
from prefect_hpcdask.report.story import Story

BAR_WIDTH = 20
CLEAR_LINE = "\r\x1b[K"


class TerminalBar:
    """It leaves the cursor at the start of its line, and gives way to each log line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = threading.RLock()
        self._shown = ""
        loggers = (logging.getLogger(name) for name in ("", "prefect", "prefect.flow_runs"))
        self._handlers = {
            handler
            for logger in loggers
            for handler in logger.handlers
            if isinstance(handler, logging.StreamHandler)
        }
        for handler in self._handlers:
            handler.addFilter(self._give_way)

    @classmethod
    def if_wanted(cls) -> "TerminalBar | None":
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        return cls(sys.stderr) if on_terminal and os.environ.get("TERM") != "dumb" else None

    def show(self, story: Story) -> None:
        columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        self._write(_line(story, columns - 1))

    def close(self) -> None:
        for handler in self._handlers:
            handler.removeFilter(self._give_way)
        self._write("")

    def _give_way(self, record: logging.LogRecord) -> bool:
        self._write("")
        return True

    def _write(self, line: str) -> None:
        with self._lock:
            if line == self._shown:
                return
            self._shown = line
            try:
                self._stream.write(f"{CLEAR_LINE}{line}\r")
                self._stream.flush()
            except (OSError, ValueError):
                pass  # the terminal has gone, as after a dropped SSH session


def _line(story: Story, width: int) -> str:
    if story.ending or not story.maps.running:
        return ""
    known = max(story.maps.running.values(), key=lambda known: known.totals.items)
    if waiting := story.waiting(known.totals.pool):
        return status.waiting(waiting)[:width]
    text = status.progress(known)
    room = min(BAR_WIDTH, width - len(text) - 3)
    if room < 5:
        return text[-width:]
    filled = room * known.totals.done // known.totals.items
    return f"[{'#' * filled:-<{room}}] {text}"
