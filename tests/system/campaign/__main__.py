"""Runs random cases for a given time, or one case again.

python -m tests.system.campaign --minutes 30
python -m tests.system.campaign numpy intel --minutes 5 --first 1000
python -m tests.system.campaign numpy --seed 17 --shrink
"""

import argparse
import sys
import time
import traceback
from collections import Counter

import dataflow as df
from tests.system.campaign.cases import check
from tests.system.campaign.models import STEPS
from tests.system.campaign.settings import SORTS
from workers.devices import libraries


def shrunk(sort, seed):
    """The steps that the failure can do without."""
    without = []
    for step in reversed(range(STEPS)):
        try:
            check(sort, seed, [step, *without])
        except Exception:
            without.insert(0, step)
    return without


def campaign(sort, first, seconds):
    """Gives the number of failures."""
    verdicts, end = Counter(), time.monotonic() + seconds
    try:
        while time.monotonic() < end:
            try:
                verdicts[check(sort, first + verdicts.total())] += 1
            except Exception:
                verdicts["FAILED"] += 1
                print(traceback.format_exc(limit=-4), flush=True)
    finally:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        print(f"{sort}, {verdicts.total()} seeds from {first}: {counts}", flush=True)
    return verdicts["FAILED"]


def main():
    drivers = {None, "numpy", *(device.driver for device in df.list_devices())}
    usable = [sort for sort, needed in SORTS.items() if drivers.issuperset(needed)]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sorts", nargs="*", default=usable, help=f"default: {' '.join(usable)}")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--first", type=int, default=int(time.time()), help="the first seed")
    parser.add_argument("--seed", type=int, help="run this case alone")
    parser.add_argument("--without", type=int, nargs="*", default=[], help="steps to leave out")
    parser.add_argument("--shrink", action="store_true", help="find steps to leave out")
    options = parser.parse_args()
    if unknown := set(options.sorts) - set(usable):
        parser.error(f"the sorts whose drivers are here are {usable}, not {unknown.pop()!r}")
    libraries.expose()
    if options.seed is None:
        seconds = options.minutes * 60 / len(options.sorts)
        failures = [campaign(sort, options.first, seconds) for sort in options.sorts]
        sys.exit(int(any(failures)))
    sort = options.sorts[0]
    without = shrunk(sort, options.seed) if options.shrink else options.without
    print(check(sort, options.seed, without))


main()
