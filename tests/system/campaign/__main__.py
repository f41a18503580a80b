"""Runs random cases for a given time, or one case again.

python -m tests.system.campaign --minutes 30
python -m tests.system.campaign numpy intel --minutes 5 --first 1000
python -m tests.system.campaign numpy --seed 17 --shrink
"""

import argparse
import itertools
import sys
import time
import traceback
from collections import Counter

import dataflow as df
from tests.system.campaign.cases import check
from tests.system.campaign.models import STEPS
from tests.system.campaign.settings import SORTS
from workers.discovery import libraries


def shrunk(sort, seed):
    """The steps that the failure can do without."""
    without = []
    for step in reversed(range(STEPS)):
        try:
            check(sort, seed, [step, *without])
        except Exception:
            without.insert(0, step)
    return without


def campaign(sorts, first, seconds):
    """Each sort gets an equal share of the time. Gives the number of failures."""
    failures = 0
    for sort in sorts:
        verdicts, end = Counter(), time.monotonic() + seconds / len(sorts)
        for seed in itertools.takewhile(
            lambda _, end=end: time.monotonic() < end, itertools.count(first)
        ):
            try:
                verdicts[check(sort, seed)] += 1
            except Exception:
                verdicts["FAILED"] += 1
                print(traceback.format_exc(limit=-4), flush=True)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        print(f"{sort}, {verdicts.total()} seeds from {first}: {counts}", flush=True)
        failures += verdicts["FAILED"]
    return failures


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
        sys.exit(min(campaign(options.sorts, options.first, options.minutes * 60), 1))
    sort = options.sorts[0]
    without = shrunk(sort, options.seed) if options.shrink else options.without
    print(check(sort, options.seed, without))


main()
