"""Runs jobs in processes of their own. They compile side by side, and each measures while the others are stopped."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

_TURN, _GO, _DONE = "turn", "go", "done"


class Channel:
    """A job's end."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.send = connection.send

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.send(_TURN)
        self._connection.recv()
        try:
            yield
        finally:
            self.send(_DONE)


def _start(work: Callable[[Any, Channel], None], job: Any, connection: Connection) -> None:
    os.setpgid(0, 0)  # so that a signal reaches its compilers too
    work(job, Channel(connection))
    connection.close()  # it is then ended, with no wait for its threads


def _signal(processes: Any, number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def run(
    work: Callable[[Any, Channel], None],
    jobs: Sequence[Any],
    receive: Callable[[Any], None],
    start_method: str,
    at_once: int,
    seconds: float,
    patient: bool = False,
) -> None:
    """Calls `work` for each job, and `receive` with all that they send. Jobs that are not done in time are dropped.

    A stopped process's kernels still run. With `patient`, turns wait until all the processes want one.
    """
    context: Any = multiprocessing.get_context(start_method)
    waiting, deadline = list(jobs), time.monotonic() + seconds
    running: dict[Any, Any] = {}
    asking: list[Any] = []

    def left() -> float:
        return max(deadline - time.monotonic(), 0)

    def is_time_for_a_turn() -> bool:
        return bool(asking) and (not patient or len(asking) == len(running))

    def patience() -> float:
        return 0 if is_time_for_a_turn() else min(left(), 1e6)

    def give_turn(connection: Any) -> None:
        others = [process for each, process in running.items() if each is not connection]
        _signal(others, signal.SIGSTOP)
        try:
            connection.send(_GO)
            if wait([connection, running[connection].sentinel], min(left(), 1e6)) == [connection]:
                connection.recv()
        finally:
            _signal(others, signal.SIGCONT)

    def end(connection: Any) -> None:
        process = running.pop(connection)
        asking[:] = [each for each in asking if each is not connection]
        _signal([process], signal.SIGKILL)
        process.kill()
        process.join()

    on_termination = signal.signal(signal.SIGTERM, signal.default_int_handler)  # no job may outlive this process
    try:
        while (waiting or running) and left():
            while waiting and len(running) < at_once:
                ours, theirs = context.Pipe()
                running[ours] = context.Process(target=_start, args=(work, waiting.pop(0), theirs))
                running[ours].start()
                theirs.close()
            wait([*running, *(process.sentinel for process in running.values())], patience())
            for connection, process in list(running.items()):
                alive: Any = process.is_alive()
                try:
                    if not connection.poll():
                        if not alive:
                            end(connection)
                    elif (message := connection.recv()) == _TURN:
                        asking.append(connection)
                    elif message != _DONE:
                        receive(message)
                except (EOFError, OSError):
                    end(connection)
            if is_time_for_a_turn():
                with suppress(EOFError, OSError):  # the next round ends that job
                    give_turn(asking.pop(0))
    finally:
        signal.signal(signal.SIGTERM, on_termination)
        for connection in list(running):
            end(connection)
