"""Random placement problems in the format of `dataflow place`, and two oracles for them."""

import json
import math
from collections import Counter
from itertools import pairwise

from placement.placer.search.files import parse


def answer(problem, seconds=1.0):
    return parse(json.dumps(problem).encode()).answer(seconds)


def random_problem(random, nodes, devices, *, constrained=False, reach=10):
    problem = {
        "devices": [{"name": f"d{d}"} for d in range(devices)],
        "nodes": [
            {"name": f"n{n}", "cost": [random.randint(1, 20) for _ in range(devices)]}
            for n in range(nodes)
        ],
        "edges": [
            {"from": f"n{source}", "to": f"n{n}", "cost": random.randint(0, 20)}
            for n in range(1, nodes)
            for source in sorted({random.randrange(max(n - reach, 0), n) for _ in range(2)})
            if random.random() < 0.8
        ],
    }
    if constrained:
        # The constraints are built around one secret assignment, which they only just allow.
        held = Counter()
        for node in problem["nodes"]:
            home = random.randrange(devices)
            node["memory"] = random.randint(0, 30)
            held[home] += node["memory"]
            if random.random() < 0.2:
                node["colocate"] = f"g{home}"
            if (other := random.randrange(devices)) != home and random.random() < 0.3:
                node["cost"][other] = None
        for index, device in enumerate(problem["devices"]):
            device["memory"] = held[index] + random.choice([0, 0, 3])
    random.shuffle(problem["nodes"])
    return problem


def check(problem, result):
    """Assert that an answer obeys every rule of its problem."""
    column = {device["name"]: index for index, device in enumerate(problem["devices"])}
    placed, ends, groups = result["nodes"], {}, {}
    assert len(placed) == len(problem["nodes"])
    for node in problem["nodes"]:
        device, start = placed[node["name"]]["device"], placed[node["name"]]["start"]
        assert start >= 0
        ends[node["name"]] = start + node["cost"][column[device]]
        assert "colocate" not in node or groups.setdefault(node["colocate"], device) == device
    for edge in problem.get("edges", []):
        source, target = placed[edge["from"]], placed[edge["to"]]
        delay = edge["cost"] * (source["device"] != target["device"])
        assert target["start"] >= ends[edge["from"]] + delay - 1e-9
    for device in problem["devices"]:
        nodes = [n for n in problem["nodes"] if placed[n["name"]]["device"] == device["name"]]
        assert sum(node.get("memory", 0) for node in nodes) <= device.get("memory", math.inf)
        spans = sorted((placed[node["name"]]["start"], ends[node["name"]]) for node in nodes)
        assert all(a[1] <= b[0] + 1e-9 for a, b in pairwise(spans))
    assert math.isclose(result["makespan"], max(ends.values(), default=0))


def optimum(problem, known):
    """The least makespan of an unconstrained problem, given one that is `known` to be reachable."""
    costs = {node["name"]: node["cost"] for node in problem["nodes"]}
    inputs = {n: [(e["from"], e["cost"]) for e in problem["edges"] if e["to"] == n] for n in costs}

    def after(name):
        readers = [edge["to"] for edge in problem["edges"] if edge["from"] == name]
        return max((min(costs[reader]) + after(reader) for reader in readers), default=0)

    tails, best = {name: after(name) for name in costs}, known

    def extend(done, free, latest):
        nonlocal best
        if len(done) == len(costs):
            best = min(best, max(free))
        for name in costs.keys() - done.keys():
            if any(source not in done for source, _ in inputs[name]):
                continue
            for device, cost in enumerate(costs[name]):
                arrivals = (
                    done[s][0] + delay * (done[s][1] != device) for s, delay in inputs[name]
                )
                start = max([free[device], *arrivals])
                # Listing tasks by start time meets every schedule once.
                if (start, device) > latest and max(start + cost + tails[name], *free) < best:
                    busy = [*free[:device], start + cost, *free[device + 1 :]]
                    extend({**done, name: (start + cost, device)}, busy, (start, device))

    extend({}, [0] * len(problem["devices"]), (-1, 0))
    return best
