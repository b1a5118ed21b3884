"""A child process that runs functions for this one. It can be given its own GPUs, and stopped at any moment."""

import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from rankstack.core.errors import UserError


class OutOfTimeError(Exception):
    pass


class Child:
    """Not multiprocessing's, which would run the user's script again in the child."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {})},
            )

    def start(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(ConnectionError):  # `result` says why it has gone
            self._pipe.send((function, arguments))

    def result(self, by: float | None = None) -> Any:
        """What the function returned or raised. `by` is a time on the monotonic clock."""
        if not self._pipe.poll(None if by is None else max(by - time.monotonic(), 0)):
            raise OutOfTimeError
        try:
            value, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            raise UserError(f"a process died with status {status}. If that is -9, memory ran out.") from None
        if error:
            raise error
        return value

    def close(self) -> None:
        if self._process.poll() is None:
            kill_process_tree(psutil.Process(self._process.pid))
        self._process.wait()
        self._pipe.close()


def kill_process_tree(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()


def die_with(pid: int) -> None:
    """Once that process is killed, this one mustn't hold on to a GPU, or write where a new run is writing."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            driver = psutil.Process(pid)
            while driver.is_running() and driver.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        kill_process_tree(psutil.Process())

    threading.Thread(target=watch, daemon=True).start()


def outcome_of(function: Callable[..., object], arguments: tuple[object, ...]) -> tuple[object, Exception | None]:
    """What it returns, or else an error that another process can raise."""
    try:
        return function(*arguments), None
    except (UserError, OSError) as error:
        return None, error
    except Exception as error:
        traceback.print_exc()
        return None, RuntimeError(f"{type(error).__name__}: {error}")


def _serve(pipe: Connection) -> None:
    while True:
        pipe.send(outcome_of(*pipe.recv()))


if __name__ == "__main__":
    die_with(int(sys.argv[2]))
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
