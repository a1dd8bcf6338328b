"""A one-line progress bar, when the flow runs on a terminal."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TextIO

from prefect_hpcdask.report import status
from prefect_hpcdask.report.story import Story

BAR_WIDTH = 20
CLEAR_LINE = "\r\x1b[K"


class TerminalBar:
    """Drawn on the first stream. It gives way to whatever is written to any of them."""

    def __init__(self, streams: Sequence[TextIO]) -> None:
        self._streams = streams
        self._draw = streams[0].write
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._shown = ""
        self._mid_line = False
        # The streams stay the same objects: log handlers hold them, and pickling knows them.
        for stream in streams:
            vars(stream)["write"] = self._giving_way(stream.write)

    @classmethod
    def if_wanted(cls) -> "TerminalBar | None":
        streams: list[TextIO] = [
            stream
            for stream in dict.fromkeys((sys.stderr, sys.stdout))
            if isinstance(stream, io.TextIOWrapper) and stream.isatty()
        ]
        taken = any("write" in vars(stream) for stream in streams)  # as by a parent flow's bar
        if sys.stderr not in streams or taken or os.environ.get("TERM") == "dumb":
            return None
        return cls(streams)

    def show(self, story: Story) -> None:
        with contextlib.suppress(OSError):
            columns = os.get_terminal_size(self._streams[0].fileno()).columns or 80
            self._replace(_line(story, columns - 1))

    def close(self) -> None:
        self._replace("")
        for stream in self._streams:
            vars(stream).pop("write", None)

    def _giving_way(self, write: Callable[[str], int]) -> Callable[[str], int]:
        def clear_then_write(text: str) -> int:
            if os.getpid() != self._pid:  # a fork may have copied the lock while it was held
                return write(text)
            with self._lock:
                if text:
                    self._replace("")
                    self._mid_line = not text.endswith("\n")
                return write(text)

        return clear_then_write

    def _replace(self, line: str) -> None:
        with self._lock:
            if line == self._shown or self._mid_line:
                return
            self._shown = line
            # The terminal may have gone, as after a dropped SSH session.
            with contextlib.suppress(OSError, ValueError):
                self._draw(f"{CLEAR_LINE}{line}\r")
                self._streams[0].flush()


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
