"""A process that runs functions for a sweep or a benchmark. It is replaced when it fails, as a GPU fault poisons it."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

MAX_TIMEOUT = 86400

# Workers are forked from a server that has imported torch and never touched a GPU, so one starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["triton_ops.tuning.sweeps.preload"])
_STARTING = threading.Lock()


class Failure(Exception):
    """The message completes a sentence about what was tried: "hung for 60 s"."""


class Worker:
    """One thread at a time may `call`. Any thread may `close`."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness = niceness
        self._running: tuple[BaseProcess, Connection] | None = None
        self._closed = False

    def call(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        process, pipe = self._running or self._start()
        try:
            pipe.send((function, arguments))
            succeeded, answer = pipe.recv() if pipe.poll(timeout) else (False, f"hung for {timeout:g} s")
        except (EOFError, OSError):
            process.join()
            succeeded, answer = False, f"crashed its process (exit code {process.exitcode})"
        if not succeeded:
            self.stop()
            raise Failure(answer)
        return answer

    def close(self) -> None:
        with _STARTING:
            self._closed = True
        self.stop()

    def _start(self) -> tuple[BaseProcess, Connection]:
        with _STARTING:
            if self._closed:
                raise Failure("was cancelled")
            pipe, far_end = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(far_end, self._niceness), daemon=True)
            process.start()
            far_end.close()
            self._running = process, pipe
            return process, pipe

    def stop(self, patience: float = 0) -> None:
        """The next call starts another process. Given some seconds of `patience`, an idle one ends by itself."""
        running, self._running = self._running, None
        if running and patience:
            running[1].close()
            running[0].join(patience)
        if running and (process := running[0]).pid and process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the assembler that it may have started
            process.kill()
            process.join()


def _serve(pipe: Connection, niceness: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C is then the parent's alone to handle
    os.nice(niceness)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(_outcome(function, arguments))


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        return True, function(*arguments)
    except (torch.OutOfMemoryError, MemoryError):
        return False, "ran out of memory"
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):  # Triton wraps the cause once for each call
            error = error.__cause__
        return False, f"failed with {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _die_with_parent() -> None:
    """A worker that outlived a killed command could hold the GPU for good."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)
