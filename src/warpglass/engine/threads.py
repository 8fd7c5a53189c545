"""Host threads."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Thread
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Pool(ThreadPoolExecutor):
    """Python's own refuses work once the main thread has ended, but other threads and exit handlers still launch."""

    _late: tuple[Future[Any], ...] = ()

    def submit(self, job: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        try:
            return super().submit(job, *args, **kwargs)
        except RuntimeError as refusal:
            if "futures after interpreter shutdown" not in str(refusal):
                raise
        future = Future[_Result]()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        Thread(target=work).start()
        self._late = (*(each for each in self._late if not each.done()), future)
        return future

    def __exit__(self, *exception: Any) -> None:
        self.shutdown()
        wait(self._late)
