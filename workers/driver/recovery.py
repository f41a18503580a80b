"""Carries a Client over the loss of workers, so that each step counts exactly once.

    halt the survivors --> did one of them commit the run? --> read the variables --> new workers
                           yes: take its state and its fetches
                           no:  take the old state, and run again

Replicas that share variables have no old state once one has begun to update them, so the survivors
first finish that run. If the survivors lack a part of some variable, the journal's replay makes the
old state on the new workers.

Nothing is decided until the state is safe on the script's host, so a second death or Ctrl-C on the
way only starts this again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from dataflow.errors import DataflowError, ResourceExhaustedError, UnavailableError
from dataflow.support.progress import charged
from workers.driver.device_set import DeviceSet, ElasticDeviceSet
from workers.driver.watchdog import LOST
from workers.driver.worker_group import listed, warn
from workers.support.interrupts import uninterrupted

T = TypeVar("T")
# The variables that are lost, and the fetches of the run in doubt if it committed.
_Salvage: TypeAlias = tuple[list[str], list[np.ndarray] | None]

# A step that kills its worker every time, as by a driver's bug, must not be run for ever.
_ATTEMPTS = 4


class Restart(Exception):
    """A death that an inner `attempt` has settled took what the outer action had done so far."""


class GivenUp(Exception):
    """Carries an inner `attempt`'s error past the outer one, which could only repeat too much."""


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
            catch_up(device_set, overwrites)
            return action()
        except Restart as restart:
            story = str(restart)
            continue
        except GivenUp as given_up:
            raise given_up.args[0] from given_up.args[0].__cause__
        except MemoryError as cause:
            raise out_of_memory(cause) from cause
        except UnavailableError:
            if not isinstance(device_set, ElasticDeviceSet) or not runner.is_connected:
                raise
            if not runner.worker_group.fault or device_set.reservations.closed:
                raise
        worker_group, fetches = runner.worker_group, None
        if not worker_group.closed:
            lost, fetches = _salvage(device_set)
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
        elif runner.variables.awaits_replay:
            runs = device_set.journal.runs
            harm = f"Its variables come from a snapshot and {runs} run{'s' * (runs != 1)}. {harm}"
        story = f"{worker_group.fault} {outcome}"
        warn(f"{story} {harm}")
        if is_done and committed and fetches is not None:
            return committed(fetches)
    runner.give_up_steps()
    raise UnavailableError(
        f"{story} This one run has now failed {_ATTEMPTS} times, and has changed no variable."
    )


def catch_up(device_set: DeviceSet, may_fail: bool = False) -> None:
    """Make any replay that is due. If it `may_fail`, those variables count as lost meanwhile."""
    runner = device_set.runner
    if not runner.variables.awaits_replay:
        return
    try:
        device_set.journal.replay(device_set.plans)
    except DataflowError as error:
        if runner.worker_group.fault:
            raise
        runner.variables.give_up_hidden()
        if not may_fail:
            error.add_note(
                "It arose in rebuilding a lost worker's variables, which the next run tries again. "
                "Call `update_devices` first, or else restore a checkpoint."
            )
            raise


def out_of_memory(error: MemoryError) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"The host has too little memory. {error}".strip())


@charged("recovery")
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


@charged("recovery")
def _salvage(device_set: DeviceSet) -> _Salvage:
    """Bring every variable to the script's host, all as of one step."""
    worker_group = device_set.runner.worker_group
    while True:
        dead = len(worker_group.dead)
        try:
            return _salvage_once(device_set)
        except UnavailableError:
            if len(worker_group.dead) == dead:
                raise


def _salvage_once(device_set: DeviceSet) -> _Salvage:
    runner = device_set.runner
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
    with uninterrupted():
        if runner.variables.awaits_replay:
            device_set.journal.roll_back()
            committed = False
        return lost, runner.conclude(endings[min(ahead)] if committed else None)
