"""Carries a Client over the loss of workers, so that each step counts exactly once.

    halt the survivors --> did one of them commit the run? --> read the variables --> new workers
                           yes: take its state and its fetches
                           no:  take the old state, and run again

Replicas that share variables have no old state once one has begun to update them, so the survivors
first finish that run.

Nothing is decided until the state is safe in the driver, so a second death or Ctrl-C on the way
only starts this again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dataflow.errors import DataflowError, ResourceExhaustedError, UnavailableError
from workers.driver.device_set import DeviceSet, ElasticDeviceSet
from workers.driver.runner import Runner
from workers.driver.watchdog import LOST
from workers.driver.worker_group import listed, warn

T = TypeVar("T")
# The variables that are lost, and the fetches of the run in doubt if it committed.
_Salvage: TypeAlias = tuple[list[str], list[np.ndarray] | None]

# A step that kills its worker every time, as by a driver's bug, must not be run for ever.
_ATTEMPTS = 4
# What `committed` gives if that run was only a part of the action, which must start again.
AGAIN: Any = object()


def attempt(
    device_set: DeviceSet,
    action: Callable[[], T],
    committed: Callable[[list[np.ndarray]], T] | None = None,
    overwrites: bool = False,
) -> T:
    """What `action` gives, done again as deaths require.

    If it made a run that committed in spite of a death, `committed` gets that run's fetches
    instead. An action that `overwrites` variables goes ahead even when some have just been lost.
    """
    runner = device_set.runner
    earlier_runs = runner.runs
    lost: list[str] = []
    for _ in range(_ATTEMPTS):
        try:
            return action()
        except MemoryError as error:
            raise out_of_memory(error) from error
        except UnavailableError:
            if not isinstance(device_set, ElasticDeviceSet) or not runner.is_connected:
                raise
            if not runner.worker_group.fault or device_set.reservations.closed:
                raise
        worker_group, fetches = runner.worker_group, None
        if not worker_group.closed:
            lost, fetches = _salvage(runner)
        # A run that an earlier call abandoned may have committed too, but nobody waits for it.
        is_done = fetches is not None and runner.runs > earlier_runs and not lost
        try:
            outcome = _regroup(device_set)
        except DataflowError as error:
            # A run that has committed must not raise. The next one tries again.
            if not is_done and (lost or not isinstance(error, UnavailableError)):
                raise
            outcome = f"The Session could not regroup: {error}"
        # Asynchronous steps are made again, unless their plans or their variables are gone.
        dropped = (
            runner.give_up_steps() if lost or runner.worker_group.names != worker_group.names else 0
        )
        if lost and not overwrites:
            raise UnavailableError(runner.variables.loss(lost))
        harm = "No step was lost."
        if lost:
            harm = f"No replica held {listed(lost)}."
        elif dropped:
            harm = f"{dropped} asynchronous step{' was' if dropped == 1 else 's were'} lost."
        warn(f"{worker_group.fault} {outcome} {harm}")
        result = committed(fetches) if is_done and committed and fetches is not None else AGAIN
        if result is not AGAIN:
            return result
    runner.give_up_steps()
    raise UnavailableError(
        f"{worker_group.fault} {outcome} This one run has now failed {_ATTEMPTS} times, "
        "and has changed no variable."
    )


def out_of_memory(error: MemoryError) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"The host has too little memory. {error}".strip())


def _regroup(device_set: ElasticDeviceSet) -> str:
    """A GPU that has hung may not open again, and then the others go on without it."""
    worker_group, reservations = device_set.runner.worker_group, device_set.reservations
    hung = {
        worker_group.names[device]
        for device, how in worker_group.dead.items()
        if how.startswith(LOST)
    }
    try:
        return device_set.regroup()
    except DataflowError as error:
        bindings, cause = reservations.bindings, error
        sound = [binding for binding in bindings if str(binding.device.name) not in hung]
        if len(sound) in (0, len(bindings)):
            raise
    try:
        reservations.bindings = sound
        device_set.regroup()
    except BaseException:
        reservations.bindings = bindings
        raise
    reservations.keep(reservations.bindings)
    return f"{cause} The Session goes on without {', '.join(sorted(hung))}."


def _salvage(runner: Runner) -> _Salvage:
    """Bring every variable to the driver, all as of one step."""
    while True:
        dead = len(runner.worker_group.dead)
        try:
            return _salvage_once(runner)
        except UnavailableError:
            if len(runner.worker_group.dead) == dead:
                raise


def _salvage_once(runner: Runner) -> _Salvage:
    worker_group, schedule = runner.worker_group, runner.in_doubt
    endings = worker_group.call("halt", dict.fromkeys(worker_group.living, (runner.runs,)))
    if schedule:
        endings |= runner.variables.shared.complete(runner.runs, runner.last_plan)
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
