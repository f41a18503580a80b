"""Where a Session's time goes, from its opening to its last step.

The process counts its stages and other causes in `progress`. What those leave is measured here, on
a clock that stands still during them: it is either a plan's run, or the time between two.
"""

from __future__ import annotations

from dataflow.support import progress
from placement.dashboard.records import Time


class Ledger:
    def __init__(self) -> None:
        self._before = progress.totals_before_stage()
        # A copy, so that what other Sessions do after this one's last step is left out.
        self._totals = dict(progress.seconds)
        self._own = dict.fromkeys(("setup", "between", "warming", "devices", "recovery"), 0.0)
        self._since = progress.uncounted()
        self._calls = self._new_calls = 0
        self._is_new = False

    def enter(self, is_first: bool) -> None:
        """A plan's run begins. What comes before its first is not repeated at every step."""
        self._add("setup" if is_first else "between")

    def leave(self, cause: str) -> None:
        self._add(cause)
        self._is_new |= cause == "warming"

    def count_call(self) -> None:
        self._calls += 1
        self._new_calls += self._is_new
        self._is_new = False
        self.take_totals()

    def take_totals(self) -> None:
        self._totals = dict(progress.seconds)

    def close(self) -> None:
        """A last checkpoint belongs to the run."""
        self._totals = {**self._totals, "saving": progress.seconds.get("saving", 0.0)}

    def so_far(self) -> Time:
        """Any thread may ask."""
        seconds = dict(self._own)
        for cause, total in self._totals.items():
            seconds[cause] = seconds.get(cause, 0.0) + total - self._before.get(cause, 0.0)
        spent = {cause: round(x, 6) for cause, x in seconds.items() if x > 0}
        return Time(spent, self._calls, self._new_calls)

    def _add(self, cause: str) -> None:
        before, self._since = self._since, progress.uncounted()
        # Another thread's stage is counted as it ends, which sets the clock back.
        self._own[cause] += max(self._since - before, 0.0)
