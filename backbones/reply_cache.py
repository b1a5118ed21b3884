"""Generated text, saved as it comes so that none is paid for twice."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rankstack.backbones.engines.base import Reply
from rankstack.core.errors import UserError

REPLY_CACHE = "replies.sqlite"


class ReplyCache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._lock = database, threading.Lock()
        database.execute("CREATE TABLE IF NOT EXISTS replies (name TEXT PRIMARY KEY, text TEXT, complete INTEGER)")
        database.execute("CREATE TABLE IF NOT EXISTS claims (author TEXT PRIMARY KEY, server TEXT)")

    def read(self, names: Iterable[str]) -> dict[str, Reply]:
        rows = (self._database.execute("SELECT * FROM replies WHERE name = ?", [name]).fetchone() for name in names)
        return {name: Reply(text, bool(complete)) for name, text, complete in filter(None, rows)}

    def save(self, name: str, reply: Reply) -> None:
        with self._lock:
            self._database.execute(
                "INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", [name, reply.text, reply.complete]
            )

    def claim(self, author: str, server: str) -> bool:
        """Whether this author's replies that name no server are this server's. The first to ask gets them all."""
        self._database.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", [author, server])
        (owner,) = self._database.execute("SELECT server FROM claims WHERE author = ?", [author]).fetchone()
        return bool(owner == server)


@contextmanager
def open_reply_cache(cache: Path) -> Iterator[ReplyCache]:
    path = cache / REPLY_CACHE
    cache.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)) as database:
            yield ReplyCache(database)
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path}: {error}. Restore it, or move it away to have its replies written again.") from None
