"""The other machines of a run, which call functions for the first one.

They meet at its TCP store, which holds only names and counters. Calls and results go through the cache that all
machines share, so nothing that comes over the store's open port is ever unpickled.
"""

import pickle
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch

from rankstack.core.errors import UserError
from rankstack.core.files import digest
from rankstack.core.progress import say
from rankstack.distributed.child import outcome_of

MAILBOX = "mailbox"
STORE_TIMEOUT = timedelta(days=7)  # a machine waits through all the stages that the driver runs alone
POLL_SECONDS, HEARTBEAT_SECONDS, SILENT_SECONDS = 0.02, 1.0, 120.0


class Machine:
    """Another machine, as the first sees it. It runs calls one by one, in the order that they were started."""

    def __init__(self, number: int, store: Any, mailbox: Path) -> None:
        self.number, self.folder = number, mailbox / str(number)
        self._store, self._started = store, 0
        self.folder.mkdir(parents=True)

    def start(self, function: Callable[..., object], *arguments: object) -> None:
        self._started += 1
        _post(self.folder / f"call-{self._started}", (function, arguments))
        self._store.set(f"call {self.number} {self._started}", "")

    def result(self) -> Any:
        """What the last function returned or raised."""
        beats, heard = 0, time.monotonic()
        while self._count("results") < self._started:
            if beats != (beats := self._count("heartbeats")):
                heard = time.monotonic()
            if beats and time.monotonic() - heard > SILENT_SECONDS:  # one that has yet to join is waited for
                raise UserError(f"machine {self.number} no longer answers. Start both commands again to resume.")
            time.sleep(POLL_SECONDS)
        value, error = _collect(self.folder / f"result-{self._started}")
        if error:
            raise error
        return value

    def _count(self, what: str) -> int:
        return int(self._store.add(f"{what} {self.number}", 0))


class Cluster:
    """Empty until it is opened, and again once it is closed, which ends `join` on the other machines."""

    def __init__(self) -> None:
        self._machines: list[Machine] = []
        self._greeting: str | None = None

    def open(self, coordinator: str | None, machines: int, shared: Path) -> None:
        store, mailbox = _open_store(coordinator, hosting=True), shared / digest(uuid.uuid4().hex)
        self._machines = [Machine(number, store, mailbox) for number in range(1, machines)]
        self._greeting = f"calling {machines - 1} more machines, with `rankstack join {coordinator}`"
        store.set(MAILBOX, mailbox.name)

    def close(self) -> None:
        if self._machines:
            shutil.rmtree(self._machines[0].folder.parent, ignore_errors=True)  # a machine may still be writing there
        while self._machines:
            del self._machines.pop()._store  # a traceback may hold the machine, and must not keep the port open

    @property
    def is_open(self) -> bool:
        return bool(self._machines)

    def call_up(self) -> list[Machine]:
        """The other machines. Before the first wait for them, it says how they join."""
        if self._greeting:
            say(self._greeting)
        self._greeting = None
        return self._machines


def serve(coordinator: str, shared: Path) -> Iterator[Callable[..., object]]:
    """On another machine: run the first one's calls until its run ends, and yield each function that has run."""
    # A wait holds up any other use of its connection, so the heartbeat has its own.
    store, second = (_open_store(coordinator, hosting=False) for _ in range(2))
    with suppress(torch.distributed.DistNetworkError, FileNotFoundError):  # the run has ended
        name = store.get(MAILBOX).decode()
        if not (name.isalnum() and (shared / name).is_dir()):
            raise UserError(f"{shared.parent} is not the run's cache. All machines must share it, at one path.")
        number = store.add("machines", 1)
        if not (folder := shared / name / str(number)).is_dir():
            raise UserError("the run has all its machines already. To add one, raise its runtime.machines.")
        ended = threading.Event()
        heartbeat = threading.Thread(target=_beat, args=(second, number, ended))
        heartbeat.start()
        try:
            for call in count(1):
                store.wait([f"call {number} {call}"])
                function, arguments = _collect(folder / f"call-{call}")
                _, error = outcome = outcome_of(function, arguments)
                with suppress(torch.distributed.DistNetworkError, FileNotFoundError):  # its own error says more
                    _post(folder / f"result-{call}", outcome)
                    store.add(f"results {number}", 1)
                if error:
                    raise UserError(str(error))
                yield function
        finally:
            ended.set()
            heartbeat.join()


def _beat(store: Any, number: int, ended: threading.Event) -> None:
    with suppress(torch.distributed.DistNetworkError):
        while store.add(f"heartbeats {number}", 1) and not ended.wait(HEARTBEAT_SECONDS):
            pass


def _open_store(address: str | None, hosting: bool) -> Any:
    host, _, port = (address or "").rpartition(":")
    try:
        store = torch.distributed.TCPStore  # type: ignore[attr-defined]
        return store(host, int(port), is_master=hosting, timeout=STORE_TIMEOUT, wait_for_workers=False)
    except (ValueError, TypeError, torch.distributed.DistError) as error:
        raise UserError(f"the coordinator '{address}' must be a free HOST:PORT of the first machine: {error}") from None


def _post(path: Path, message: object) -> None:
    path.write_bytes(pickle.dumps(message))


def _collect(path: Path) -> Any:
    message = pickle.loads(path.read_bytes())
    path.unlink()
    return message
