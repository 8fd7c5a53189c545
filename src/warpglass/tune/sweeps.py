"""Maps a function over points, on local processes or on Dask, so that a kill loses nothing that had finished."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import multiprocessing
import os
import pickle
import queue
import re
import reprlib
import shutil
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpglass.errors import Error, install_hint
from warpglass.files.cache import digest, package_digest
from warpglass.files.documents import check_version
from warpglass.tune.processes import Unfinished, describe_exit, flush_output, pack, start_worker

Function = Callable[[Any], Any]
Confirm = Callable[[Any, Any], bool]

FORMAT, VERSION = "warpglass-sweep", 1
_HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n"

CONNECT_SECONDS, WORKERLESS_SECONDS = 5, 120
_POLL_SECONDS = 1
_TRIES = 3
_RESUME = "run the sweep again to go on from what was saved"

_unpacked = functools.cache(pickle.loads)


@dataclass(frozen=True)
class Outcome:
    """A point's value, or else its error. One that is not `final` is tried again when the sweep is resumed."""

    value: Any = None
    error: str | None = None
    final: bool = True
    resumed: bool = False


Task = Callable[[Any], Outcome]


def _attempt(function: Function, confirm: Confirm | None, work: tuple[Any, Outcome | None]) -> Outcome:
    """Of a point and its saved outcome. A value goes through JSON, so that it is the same whether new or resumed."""
    point, saved = work
    try:
        if confirm and saved and saved.error is None and confirm(point, saved.value):
            return saved
        return Outcome(json.loads(json.dumps(function(point))))
    except Error as error:
        return Outcome(error=str(error), final=not isinstance(error, Unfinished))
    except Exception as error:
        return Outcome(error=f"{type(error).__name__}: {error}", final=False)


class Journal:
    """JSON Lines, in which nothing is rewritten. A torn or damaged line is a result to compute again."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name, self._path = os.fspath(path), Path(path).absolute()
        self.outcomes: dict[str, Outcome] = {}
        try:
            content = self._path.read_bytes() if self._path.is_file() else b""
        except OSError as error:
            raise Error(f"cannot read {self._name}: {error.strerror}; save the sweep in another file") from None
        if _HEADER.startswith(content):
            self._append(_HEADER[len(content) :])
            return
        header, *lines = content.splitlines()
        self._require_ours(_parsed(header))
        for record in map(_parsed, lines):
            if isinstance(record.get("key"), str) and ("value" in record or isinstance(record.get("error"), str)):
                self.outcomes[record["key"]] = Outcome(record.get("value"), record.get("error"), resumed=True)
        self._append(b"" if content.endswith(b"\n") else b"\n")

    def add(self, key: str, point: Any, outcome: Outcome) -> None:
        result = {"value": outcome.value} if outcome.error is None else {"error": outcome.error}
        self._append(json.dumps({"key": key, "point": point, **result}).encode() + b"\n")

    def _require_ours(self, header: dict[str, Any]) -> None:
        if header.get("format") != FORMAT:
            raise Error(f"{self._name} exists and is not a saved sweep, so it is left alone; name a new file")
        check_version(header.get("version"), "version", self._name, VERSION)

    def _append(self, line: bytes) -> None:
        try:
            with self._path.open("ab") as file:
                is_gone = not file.tell() and not _HEADER.endswith(line)  # The cache may have dropped the file.
                file.write(_HEADER * is_gone + line)
        except OSError as error:
            raise Error(f"cannot write {self._name}: {error.strerror}; save the sweep in another file") from None


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def sweep(
    function: Function,
    points: Iterable[Any],
    *,
    save: str | os.PathLike[str] | None = None,
    context: Any = None,
    fresh: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    confirm: Confirm | None = None,
) -> list[Outcome]:
    """The outcome of `function(point)` for each point, in their order. Points and values are what JSON can hold.

    The work goes to `workers` local processes (by default one a core; with 0, this process), or to the Dask cluster at
    the address `scheduler`. `progress` gets how many points are done, and how many there are.

    Each outcome is appended to the file `save` as it arrives. Unless `fresh`, one that is already there is used again,
    if the point, the `context` and Warpglass are the same. So `context` holds whatever else a value depends on: which
    function this is, and the content of the files that it reads. Where that is not known beforehand,
    `confirm(point, value)` runs on a worker and tells whether a saved value still holds; no saved error is then used.
    """
    from warpglass.runtime.options import host_cores

    _require_one_place(workers, scheduler)
    shared, texts = digest(package_digest(), _as_json(context)), [_as_json(point) for point in points]
    keys = [digest(shared, text) for text in texts]
    wanted = {key: json.loads(text) for key, text in zip(keys, texts, strict=True)}
    journal = None if save is None else Journal(save)
    saved = journal.outcomes if journal and not fresh else {}
    outcomes = {key: saved[key] for key in wanted if key in saved and not confirm}
    report = progress or (lambda done, total: None)
    report(len(outcomes), len(wanted))
    if missing := {key: (point, saved.get(key)) for key, point in wanted.items() if key not in outcomes}:
        task = functools.partial(_attempt, function, confirm)
        if scheduler is None:
            arriving = _compute_locally(task, missing, host_cores() if workers is None else workers)
        else:
            arriving = _compute_on_dask(task, missing, scheduler)
        with contextlib.closing(arriving):
            for key, outcome in arriving:
                if journal and outcome.final and not outcome.resumed:
                    journal.add(key, wanted[key], outcome)
                outcomes[key] = outcome
                report(len(outcomes), len(wanted))
    return [outcomes[key] for key in keys]


def _require_one_place(workers: object, scheduler: object) -> None:
    if workers is not None and (type(workers) is not int or workers < 0):
        raise Error(f"workers must be an integer, 0 or more, not {reprlib.repr(workers)}")
    if scheduler is not None and not (isinstance(scheduler, str) and scheduler.strip()):
        raise Error(f"a scheduler is an address such as tcp://127.0.0.1:8786, not {reprlib.repr(scheduler)}")
    if workers is not None and scheduler is not None:
        raise Error("a Dask cluster has its own workers; give a number of workers or a scheduler, not both")


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise Error(
            f"a sweep's points and context must fit JSON, and {reprlib.repr(value)} does not: {error}"
        ) from None


def _on_process(task: bytes, point: Any) -> Outcome:
    outcome: Outcome = _unpacked(task)(point)
    flush_output()
    return outcome


def _compute_locally(task: Task, points: Mapping[str, Any], workers: int) -> Generator[tuple[str, Outcome]]:
    """Each key with its outcome, as they finish. Points are started in their order.

    Each process is a pool of its own, since a death breaks a whole pool, and must cost only the point that caused it.
    """
    if not workers:
        yield from ((key, task(point)) for key, point in points.items())
        return
    from loky import ProcessPoolExecutor

    packed, waiting, deaths = pack(task), deque(points), Counter[str]()
    idle: list[Any] = []
    running: dict[Future[Outcome], tuple[Any, str]] = {}
    lifeline, own_end = multiprocessing.Pipe(duplex=False)
    scratch = tempfile.mkdtemp(prefix="warpglass-")
    new_pool = functools.partial(ProcessPoolExecutor, 1, initializer=start_worker, initargs=(lifeline, scratch))
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                pool = idle.pop() if idle else new_pool()
                try:
                    future = pool.submit(_on_process, packed, points[waiting[0]])
                    running[future] = pool, waiting.popleft()
                except BrokenExecutor:  # It died while idle.
                    pool.shutdown()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                pool, key = running.pop(future)
                if (error := future.exception()) is None:
                    idle.append(pool)
                    yield key, future.result()
                    continue
                pool.shutdown(kill_workers=True)
                deaths[key] += 1
                if deaths[key] < _TRIES:
                    waiting.appendleft(key)
                else:
                    yield key, Outcome(error=f"{_cause(error)}, {_TRIES} times", final=False)
    finally:
        for pool in [*idle, *(pool for pool, _ in running.values())]:
            pool.shutdown(kill_workers=True)
        own_end.close()
        lifeline.close()
        shutil.rmtree(scratch, ignore_errors=True)


def _cause(error: BaseException) -> str:
    status = re.search(r"\{\w+\((-?\d+)\)\}", str(error)) if isinstance(error, BrokenExecutor) else None
    return describe_exit(int(status[1])) if status else f"{type(error).__name__}: {error}"


def _on_dask_worker(package: str, task: bytes, point: bytes) -> Outcome:
    if package != package_digest():
        raise Error("a Dask worker has another version of Warpglass; install the same one on every machine")
    outcome: Outcome = pickle.loads(task)(pickle.loads(point))
    return outcome


@contextlib.contextmanager
def _quiet_client() -> Iterator[None]:
    """Dask logs a lost scheduler with a traceback, where one sentence will do."""
    logger = logging.getLogger("distributed.client")
    logger.addFilter(silence := lambda record: False)
    try:
        yield
    finally:
        logger.removeFilter(silence)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise Error(f"a scheduler needs Dask; {install_hint('dask')}") from None
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise Error(
            f"cannot reach a Dask scheduler at {address!r}: {error}; pass the address that `dask scheduler` prints"
        ) from None


def _compute_on_dask(task: Task, points: Mapping[str, Any], address: str) -> Generator[tuple[str, Outcome]]:
    """Earlier points have priority. The scheduler gives a dead worker's points to the others."""
    packed, finished, keys = pack(task), queue.SimpleQueue[Any](), {}
    with _quiet_client(), _connect(address) as client:
        for rank, (key, point) in enumerate(points.items()):
            # As bytes, since Dask looks into lists and mappings for names of its own.
            future = client.submit(_on_dask_worker, package_digest(), packed, pack(point), pure=False, priority=-rank)
            future.add_done_callback(finished.put)
            keys[future] = key
        last_worker = time.monotonic()
        while keys:
            try:
                future = finished.get(timeout=_POLL_SECONDS)
                outcome = _dask_outcome(future, address)
            except (queue.Empty, TimeoutError) as silence:
                if isinstance(silence, TimeoutError):  # the result died with its worker, and is being made again
                    finished.put(future)
                if _has_workers(client, address):
                    last_worker = time.monotonic()
                elif time.monotonic() - last_worker > WORKERLESS_SECONDS:
                    raise Error(
                        f"the scheduler at {address} has had no worker for {WORKERLESS_SECONDS} s; "
                        f"start one with `dask worker {address}`, and {_RESUME}"
                    ) from None
            else:
                last_worker = time.monotonic()
                yield keys.pop(future), outcome


def _dask_outcome(future: Any, address: str) -> Outcome:
    from distributed import KilledWorker

    try:
        outcome: Outcome = future.result(timeout=_POLL_SECONDS)
    except KilledWorker:
        return Outcome(error="every worker that tried it died", final=False)
    except (Error, TimeoutError):
        raise
    except (CancelledError, OSError):
        raise _lost(address) from None
    except Exception as error:
        raise Error(
            f"the cluster cannot start a task ({type(error).__name__}: {error}); "
            "its scheduler and its workers need the same Python and packages as this machine"
        ) from None
    return outcome


def _has_workers(client: Any, address: str) -> bool:
    try:
        return bool(client.nthreads())
    except Exception:  # Dask reports a closed client by the plain class
        raise _lost(address) from None


def _lost(address: str) -> Error:
    return Error(f"the scheduler at {address} is gone; start it, and {_RESUME}")
