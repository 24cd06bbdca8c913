"""Keeps the GPU busy while a record is still being written.

Eager PyTorch launches each call as it is made, and a record would launch nothing until its end. But a model nearly
always does what it did last time. So once a record begins as an earlier one did, that one's program starts, and goes
on as far as the two agree. It writes only memory of its own, so a wrong guess costs time and changes no result.
"""

import math
from collections.abc import Callable
from typing import Any

from ... import _core
from . import room
from .program import Program, Run

_MOST_OPENINGS = 1024
# A visit to the runner costs the host as much as recording a few calls, so it must bring the GPU enough work.
_STEPS_BETWEEN_VISITS, _SECONDS_OF_A_VISIT = 12, 250e-6

# For each opening, the last program that followed it, and whether no other did just before.
_followers: dict[Any, tuple[Program, bool]] = {}


class Guess:
    def __init__(self, opening: Any) -> None:
        self.opening = opening
        program, repeated = _followers.get(opening, (None, False))
        self.program = program if repeated else None
        self.run: Run | None = None
        self.agreed = 0

    def due(self) -> int | None:
        """The number of steps at which the next visit is worth its cost."""
        if self.program is None:
            return None
        enough = math.ceil(_SECONDS_OF_A_VISIT / (self.program.seconds_per_step or 1e-12))
        return self.agreed + max(_STEPS_BETWEEN_VISITS, enough)

    def follow(self, steps: _core.Steps, start: Callable[[Program], Run]) -> None:
        program, run, self.program, self.run = self.program, self.run, None, None  # unless all goes well
        if program is not None and program.key.startswith(steps.key()) and (run or room.shortage(program) is None):
            run = run or start(program)
            run.advance(steps.addresses[: program.early_inputs])
            self.program, self.run, self.agreed = program, run, len(steps)

    def conclude(self, program: Program) -> Run | None:
        """Gives the run that has begun, if it is this program's."""
        if len(_followers) >= _MOST_OPENINGS:
            _followers.clear()
        _followers[self.opening] = program, _followers.get(self.opening, (program,))[0] is program
        run, self.run = self.run, None
        return run if self.program is program else None
