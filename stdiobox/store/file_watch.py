"""Whether the SQLite files that a running box has open are still the store.

SQLite goes on with files that were deleted or written over, and nobody else sees what it does there.
"""

import ctypes
import os
import sqlite3
import struct
import threading
from pathlib import Path

from stdiobox.store.sql import Replaced, unavailable

# Of the file's header: the counts of changes to the file and to its schema. SQLite never lowers them.
_COUNTS = struct.Struct(">24xI12xI")

# SQLite's WAL format: a commit becomes visible by rewriting both copies of this header, with a higher count.
_LOG_INDEX_HEADER_BYTES = 2 * 48


class FileWatch:
    def __init__(self, path: Path, anchor: sqlite3.Connection) -> None:
        self._path, self._name = path, str(path)
        # While one connection is open, SQLite itself removes none of the files.
        self._anchor = anchor
        anchor.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._files = {name: os.stat(name) for name in (str(path), f"{path}-wal", f"{path}-shm")}
        # Kept open, because closing them drops the locks that SQLite holds in this process.
        self._descriptor = os.open(path, os.O_RDONLY)
        self._log_index = os.open(f"{path}-shm", os.O_RDONLY)
        self._counts: tuple[int, ...] = (0, 0)
        self._lock = threading.Lock()
        self._replaced = self._closed = False
        self.check()

    def check(self) -> None:
        """Raises Replaced, from the first time on: what was done to the files since cannot be known."""
        if not self._in_place():
            raise unavailable(
                f"{self._path} was deleted, replaced or written over while the box ran",
                "Stop the box. If this was a restore, do it again while the box is stopped. Then start it.",
                Replaced,
            )

    def mark(self) -> object:
        """Differs after every commit, whichever process made it, and after a restore. None when in doubt."""
        if self._replaced or self._closed:
            return None
        try:
            found, index_links = os.stat(self._name), os.fstat(self._log_index).st_nlink
            index = os.pread(self._log_index, _LOG_INDEX_HEADER_BYTES, 0)
        except OSError:
            return None
        return found.st_ino, found.st_ctime_ns, index_links, index

    def close(self) -> None:
        """Call it when every other connection is closed."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        if not self._replaced:
            self._anchor.close()
            os.close(self._descriptor)
            os.close(self._log_index)

    def _in_place(self) -> bool:
        with self._lock:
            if not (self._replaced or self._closed) and (self._moved() or self._written_over()):
                self._replaced = True
                # Never closed, even at exit: the last to close would fold the old log into the new file.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._anchor))
            return not self._replaced

    def _moved(self) -> bool:
        try:
            return not all(os.path.samestat(os.stat(name), was) for name, was in self._files.items())
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def _written_over(self) -> bool:
        try:
            header = os.pread(self._descriptor, _COUNTS.size, 0)
        except OSError:
            return False
        before, self._counts = self._counts, _COUNTS.unpack(header.ljust(_COUNTS.size, b"\0"))
        return self._counts[0] < before[0] or self._counts[1] < before[1]
