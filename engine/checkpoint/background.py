"""Work that goes on beside the loop."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future


class Background:
    """Runs actions in order. Unlike an executor's, its threads do not hold up a process that is leaving."""

    def __init__(self, name: str) -> None:
        self._name, self._pending = name, deque[Future[None]]()

    def start(self, action: Callable[[], None]) -> Future[None]:
        """The action is skipped if the one before it fails."""
        before, future = self._pending[-1] if self._pending else None, Future[None]()

        def run() -> None:
            try:
                if before:
                    before.result()
                action()
                future.set_result(None)
            except BaseException as error:  # raised again by `wait`
                future.set_exception(error)

        self._pending.append(future)
        threading.Thread(target=run, name=self._name, daemon=True).start()
        return future

    def poll(self) -> None:
        """Raise the error of an action that has failed."""
        while self._pending and self._pending[0].done():
            self.wait(len(self._pending) - 1)

    def wait(self, leaving: int = 0) -> None:
        """Until at most so many are left. A failure stays, so all ranks skip the same later actions."""
        while len(self._pending) > leaving:
            self._pending[0].result()
            self._pending.popleft()
