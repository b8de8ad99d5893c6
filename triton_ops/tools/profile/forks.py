"""A script may fork. Its processes then agree on the one that is profiled, and all of them end with that one."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

_NOBODY, _OVER = 0, -1
_KEEP_RUNNING = 255  # in place of an exit status


class Forks:
    """The script's own process is profiled once it takes a step. Until then, the first child to take one is."""

    def __init__(self) -> None:
        shared = multiprocessing.get_context("fork")
        self._first, self._profiled = os.getpid(), shared.Value("i", _NOBODY)
        self.seen_steps = shared.RawValue("q", 0)
        self._reader, self._writer = os.pipe()

    @property
    def is_first(self) -> bool:
        return os.getpid() == self._first

    @property
    def is_profiled(self) -> bool:
        return self._profiled.value == os.getpid()

    def claim(self, for_good: bool = False) -> bool:
        """Whether this process is the profiled one, which after a claim `for_good` is the only one to report."""
        with self._profiled.get_lock():
            profiled = self._profiled.value
            if is_ours := profiled in (_NOBODY, os.getpid()) or (self.is_first and profiled != _OVER):
                self._profiled.value = _OVER if for_good else os.getpid()
        if profiled == _OVER:
            self._wait_for_the_end()
        return is_ours

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Inside the block, the first process ends when a child has called `exit`."""
        (watcher := threading.Thread(target=self._watch, daemon=True)).start()
        try:
            yield
        finally:
            if self.is_first:
                os.write(self._writer, bytes([_KEEP_RUNNING]))
                watcher.join()
                os.close(self._reader)
                os.close(self._writer)

    def exit(self, status: int) -> NoReturn:
        """Ends the whole script at once, with none of its handlers."""
        if not self.is_first:
            os.write(self._writer, bytes([status]))
            self._wait_for_the_end()
        for child in multiprocessing.active_children():
            child.terminate()
        os._exit(status)

    def end_if_child(self, error: BaseException | None = None) -> None:
        """At the script's end. An orderly exit would wait for ever for the profiler's threads, which a child lacks."""
        if self.is_first:
            return
        status = error.code if isinstance(error, SystemExit) else error
        with contextlib.suppress(ValueError, OSError):  # the script may have closed its streams
            if error and not isinstance(status, int):
                traceback.print_exception(error)
            sys.stdout.flush()
        os._exit(status if isinstance(status, int) else int(bool(error)))

    def _watch(self) -> None:
        if (status := os.read(self._reader, 1)[0]) != _KEEP_RUNNING:
            self.exit(status)

    def _wait_for_the_end(self) -> NoReturn:
        """A child that left sooner would let the first process go on with the script."""
        while self._first in (os.getpid(), os.getppid()):
            time.sleep(0.05)
        os._exit(0)
