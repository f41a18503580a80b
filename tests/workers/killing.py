"""Deaths of workers that are threads: their connections close, and every later call fails."""

from workers.runtime.mailbox import Stopped
from workers.support.liveness import WorkerDied


class Killer:
    """Each method is about the Session's workers of the moment, unless it says otherwise."""

    def __init__(self, session):
        self._runner = session._runner

    def now(self, device):
        self._cut_off(device)._stop()

    def in_next_step(self, device, fraction):
        """That far through the plan that the device ran last."""

        def die():
            self._cut_off(device)._mailbox._closed = True
            raise Stopped

        *_, executor = self._worker_session(device)._executors.values()
        executor.run_timed = executor.run
        for actions in {id(x): x for x in (executor._actions, executor._later_actions)}.values():
            actions.insert(int(fraction * (len(actions) + 1)), die)

    def when_called(self, device, method):
        def die(*_):
            self.now(device)
            raise WorkerDied

        setattr(self._worker_session(device), method, die)

    def before_run(self, count, device):
        """The worker that the device has once so many more runs have been asked for."""
        run, left = self._runner.run, iter(range(count))

        def counted(*arguments, **named):
            if next(left, None) is None:
                del self._runner.run
                self.now(device)
            return run(*arguments, **named)

        self._runner.run = counted

    def _worker_session(self, device):
        worker_group = self._runner.worker_group
        return worker_group.handles[device]._call.__self__._worker_sessions[worker_group.session]

    def _cut_off(self, device):
        worker_session = self._worker_session(device)
        handle = self._runner.worker_group.handles[device]
        alive = handle._call

        def dead(session, method, *arguments):
            if method == "close":
                alive(session, method, *arguments)
            raise WorkerDied

        handle._call = dead
        worker_session.transport.interrupt()
        return worker_session


def lose_devices(session, devices):
    """Kills their workers, and has the Session find that their host has gone."""
    reservations = session._device_set.reservations

    def drop_lost_hosts(_):
        del reservations.drop_lost_hosts
        bindings = reservations.bindings
        reservations.bindings = [x for number, x in enumerate(bindings) if number not in devices]
        return [str(bindings[number].device.name) for number in devices]

    reservations.drop_lost_hosts = drop_lost_hosts
    for device in devices:
        Killer(session).now(device)
