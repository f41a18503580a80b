"""Carries a Session over the loss of workers, so that each step counts exactly once.

    halt the survivors --> did one of them commit the run? --> read the variables --> a new Crew
                           yes: take its state and its fetches
                           no:  take the old state, and run again

Nothing is decided until the state is safe in the driver, so a second death or Ctrl-C on the way
only starts this again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dataflow.errors import DataflowError, ResourceExhaustedError, UnavailableError
from workers.driver.device_set import Seating
from workers.driver.runner import Runner
from workers.driver.watch import LOST
from workers.driver.worker_group import listed, warn

T = TypeVar("T")
# The variables that are lost, and the fetches of the run in doubt if it committed.
_Salvage: TypeAlias = tuple[list[str], list[np.ndarray] | None]

# A step that kills its worker every time, as by a driver's bug, must not be run for ever.
_ATTEMPTS = 4
# What `committed` gives if that run was only a part of the action, which must start again.
AGAIN: Any = object()


def attempt(
    seating: Seating,
    action: Callable[[], T],
    committed: Callable[[list[np.ndarray]], T] | None = None,
    overwrites: bool = False,
) -> T:
    """What `action` gives, done again as deaths require.

    If it made a run that committed in spite of a death, `committed` gets that run's fetches
    instead. An action that `overwrites` variables goes ahead even when some have just been lost.
    """
    runner = seating.runner
    earlier_runs = runner.runs
    lost: list[str] = []
    for _ in range(_ATTEMPTS):
        try:
            return action()
        except MemoryError as error:
            raise out_of_memory(error) from error
        except UnavailableError:
            if not runner.crew.fault or seating.roster.closed:
                raise
        crew, fetches = runner.crew, None
        if not crew.closed:
            lost, fetches = _salvage(runner)
        # A run that an earlier call abandoned may have committed too, but nobody waits for it.
        is_done = fetches is not None and runner.runs > earlier_runs and not lost
        try:
            outcome = _regroup(seating)
        except DataflowError as error:
            # A run that has committed must not raise. The next one tries again.
            if not is_done and (lost or not isinstance(error, UnavailableError)):
                raise
            outcome = f"The Session could not regroup: {error}"
        # Asynchronous steps are made again, unless their plans or their variables are gone.
        dropped = runner.give_up_steps() if lost or runner.crew.names != crew.names else 0
        if lost and not overwrites:
            raise UnavailableError(runner.variables.loss(lost))
        harm = "No step was lost."
        if lost:
            harm = f"No replica held {listed(lost)}."
        elif dropped:
            harm = f"{dropped} asynchronous step{' was' if dropped == 1 else 's were'} lost."
        warn(f"{crew.fault} {outcome} {harm}")
        result = committed(fetches) if is_done and committed and fetches is not None else AGAIN
        if result is not AGAIN:
            return result
    runner.give_up_steps()
    raise UnavailableError(
        f"{crew.fault} {outcome} This one run has now failed {_ATTEMPTS} times, and has changed no "
        "variable."
    )


def out_of_memory(error: MemoryError) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"The host has too little memory. {error}".strip())


def _regroup(seating: Seating) -> str:
    """A card that has hung may not open again, and then the others go on without it."""
    crew, roster = seating.runner.crew, seating.roster
    hung = {crew.names[device] for device, how in crew.dead.items() if how.startswith(LOST)}
    try:
        return seating.regroup()
    except DataflowError as error:
        seats, cause = roster.seats, error
        sound = [seat for seat in seats if str(seat.device.name) not in hung]
        if len(sound) in (0, len(seats)):
            raise
    try:
        roster.seats = sound
        seating.regroup()
    except BaseException:
        roster.seats = seats
        raise
    roster.keep(roster.seats)
    return f"{cause} The Session goes on without {', '.join(sorted(hung))}."


def _salvage(runner: Runner) -> _Salvage:
    """Bring every variable to the driver, all as of one step."""
    while True:
        dead = len(runner.crew.dead)
        try:
            return _salvage_once(runner)
        except UnavailableError:
            if len(runner.crew.dead) == dead:
                raise


def _salvage_once(runner: Runner) -> _Salvage:
    crew, schedule = runner.crew, runner.in_doubt
    endings = crew.call("halt", dict.fromkeys(crew.living, (runner.runs,)))
    written = schedule.written if schedule else frozenset()
    homes = [schedule.homes[x] for x in written if schedule and x in schedule.homes]
    # A device that writes nothing may finish before the decision, so its ending proves nothing.
    ahead = {x for home in homes for x in home.devices if endings.get(x) is not None}
    behind = endings.keys() - ahead
    can_rewind = all(home.cover(behind) for home in homes)
    committed = bool(ahead) and (all(home.cover(ahead) for home in homes) or not can_rewind)
    current = ahead if committed else behind

    def trusted(name: str, devices: Sequence[int]) -> list[int]:
        return [x for x in devices if x in (current if name in written else endings)]

    lost = runner.variables.evacuate(trusted)
    return lost, runner.conclude(endings[min(ahead)] if committed else None)
