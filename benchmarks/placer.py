"""The search against HEFT, against exhaustive search, and on a very large graph.

python benchmarks/placer.py [FOLDER_OF_PROBLEM_FILES] [--seconds 4]
"""

import argparse
import json
import sys
import time
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean

sys.path.insert(0, str(Path(__file__).parent.parent))

from placement.placer.search.files import parse
from placement.placer.search.timing import heft
from tests.placement.problems import answer, check, optimum, random_problem


def files(folder, seconds):
    ratios = []
    print(f"{'problem':24}{'nodes':>7}{'HEFT':>11}{'ours':>11}{'ratio':>8}")
    for path in sorted(folder.glob("*.json")):
        named = parse(path.read_bytes())
        result = named.answer(seconds)
        check(json.loads(path.read_bytes()), result)
        listed = heft(named.problem)
        theirs, ours = listed.makespan if listed else float("nan"), result["makespan"]
        print(f"{path.stem:24}{len(named.nodes):7}{theirs:11.2f}{ours:11.2f}{ours / theirs:8.3f}")
        if listed and len(named.nodes) > 50:
            ratios.append(ours / theirs)
    if ratios:
        print(f"Geometric mean over graphs of more than 50 nodes: {geometric_mean(ratios):.3f}")


def small(count):
    random, ratios = Random(0), []
    for _ in range(count):
        problem = random_problem(random, random.randint(5, 10), random.randint(2, 4))
        ours = answer(problem)["makespan"]
        ratios.append(ours / optimum(problem, ours))
    print(
        f"{count} random problems of 5 to 10 nodes, over the optimum: "
        f"mean {fmean(ratios):.4f}, worst {max(ratios):.4f}"
    )


def large():
    problem = random_problem(Random(0), 10_000, 16, reach=200)
    data = json.dumps(problem).encode()
    began = time.perf_counter()
    named = parse(data)
    result = named.answer(2.0)
    taken = time.perf_counter() - began
    check(problem, result)
    ratio = result["makespan"] / heft(named.problem).makespan
    print(f"10,000 nodes on 16 devices: read and placed in {taken:.2f} s, {ratio:.3f} of HEFT")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--small", type=int, default=30, help="how many random problems")
    arguments = parser.parse_args()
    if arguments.folder:
        files(arguments.folder, arguments.seconds)
    small(arguments.small)
    large()
