"""What a command's processes share: their settings, and one file to which each appends records as things happen.

Both lie in a folder that only the user can open, and that the environment names.
"""

from __future__ import annotations

import functools
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warpglass.errors import Error
from warpglass.runtime.options import Settings

VARIABLE = "WARPGLASS_SESSION"


class Failure(NamedTuple):
    """What ended a process. A consequence is that of another's ending, as a launcher's is."""

    message: str
    is_consequence: bool = False


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings, self._owner = settings, os.getpid()
        self.folder = Path(tempfile.mkdtemp(prefix="warpglass-"))
        (self.folder / "settings").write_bytes(pickle.dumps(settings))
        self._records = (self.folder / "records").open("w+b")

    def records(self) -> Iterator[Any]:
        """Those since the last call, in the order in which they were sent."""
        while True:
            start = self._records.tell()
            try:
                record = pickle.load(self._records)
            except (EOFError, pickle.UnpicklingError):
                self._records.seek(start)
                return
            yield record

    def close(self) -> None:
        self._records.close()
        if os.getpid() == self._owner:
            shutil.rmtree(self.folder, ignore_errors=True)


def folder() -> Path:
    if not (path := os.environ.get(VARIABLE)) or not os.path.isdir(path):
        raise Error("this process has no GPU, as no command of Warpglass is running it; put `warpglass run` before it")
    return Path(path)


@functools.cache
def settings() -> Settings:
    """Of the session that this process belongs to."""
    found: Settings = pickle.loads((folder() / "settings").read_bytes())
    return found


@functools.cache
def _channel() -> int:
    return os.open(folder() / "records", os.O_WRONLY | os.O_APPEND)


def send(record: object) -> None:
    """One write, which no other process's can split and no crash can undo."""
    os.write(_channel(), pickle.dumps(record))
