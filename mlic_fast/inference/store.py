"""The store behind every cache: bytes by key, in one SQLite file."""

import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

FILE = "cache.sqlite"

# The times have a table of their own, as SQLite would write a large value again to change one.
_TABLES = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, checksum INTEGER, value BLOB);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, time REAL);
"""
_DROP_THE_OLDEST = """
DELETE FROM entries WHERE key IN (
    SELECT key FROM (
        SELECT key, time, SUM(LENGTH(value)) OVER (ORDER BY time DESC) AS total
        FROM entries JOIN uses USING (key)
    ) WHERE total > ? AND time < (SELECT MAX(time) FROM uses)
)
"""
_WAIT = 120  # seconds, for another process that is writing

# The faults that come from the file's content, and not from its disk, its rights or its locks.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_FAULTS = (sqlite3.Error, UnicodeDecodeError, OverflowError, OSError)


@dataclass(frozen=True)
class Store:
    """Threads and processes may share it. A key names all that shapes its value, so none is stale.

    Attributes:
        most_bytes: Past this size, the entries that were used longest ago go. 0 is no limit.
    """

    folder: Path
    most_bytes: int = 0

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """The entries that are there and whole. The caller computes the others."""
        found = {}
        with suppress(*_FAULTS):  # `put` mends or names them, and the folder may be read-only
            if (self.folder / FILE).is_file():
                with self._opened() as database:
                    database.execute("BEGIN")  # or each query would lock the file anew
                    for key in keys:
                        query = "SELECT checksum, value FROM entries WHERE key = ?"
                        for checksum, value in database.execute(query, [key]):
                            if isinstance(value, bytes) and checksum == _checksum(key, value):
                                found[key] = value
                    database.commit()
                    self._mark_as_used(database, found)
        return found

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Store all of ``entries``, or raise OSError and store none. A damaged file is replaced."""
        try:
            try:
                self._put(entries)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
                    raise
                (self.folder / FILE).unlink(missing_ok=True)
                self._put(entries)
        except _FAULTS as error:
            raise OSError(f"cannot write to the cache {self.folder / FILE}: {error}") from error

    def _put(self, entries: Mapping[str, bytes]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._opened() as database:
            database.executescript(_TABLES)
            rows = ((key, _checksum(key, value), value) for key, value in entries.items())
            query = "REPLACE INTO entries (key, checksum, value) VALUES (?, ?, ?)"
            database.executemany(query, rows)
            self._mark_as_used(database, entries)
            if self.most_bytes:
                database.execute(_DROP_THE_OLDEST, [self.most_bytes])

    def _mark_as_used(self, database: sqlite3.Connection, keys: Iterable[str]) -> None:
        if self.most_bytes:
            now = time.time()
            database.executemany("REPLACE INTO uses VALUES (?, ?)", ((key, now) for key in keys))

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """One transaction. No connection outlives it, so none crosses a thread or a fork."""
        with closing(sqlite3.connect(self.folder / FILE, _WAIT)) as database, database:
            yield database


def _checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))
