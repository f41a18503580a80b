import json
import time
from dataclasses import replace
from random import Random

import pytest

from dataflow.errors import InvalidArgumentError
from placement.placer.search.files import parse
from placement.placer.search.problem import Flow, LinkCost, Machine, Problem, Task
from placement.placer.search.solve import Budget, solve
from placement.placer.search.timing import evaluate, heft
from tests.placement.problems import answer, check, optimum, random_problem

TWO_NODES = {
    "devices": [{"name": "a", "memory": 8e9}, {"name": "b"}],
    "nodes": [
        {"name": "n0", "cost": [14, 16], "memory": 1e6, "colocate": "g1"},
        {"name": "n1", "cost": [None, 9]},
    ],
    "edges": [{"from": "n0", "to": "n1", "cost": 18}],
}


def solved(problem, moves, seed=0):
    named = parse(json.dumps(problem).encode())
    solution = solve(named.problem, Budget(moves), seed=seed)
    nodes = {
        name: {"device": named.devices[device], "start": start}
        for name, device, start in zip(named.nodes, solution.devices, solution.starts, strict=True)
    }
    return named.problem, {"makespan": solution.makespan, "nodes": nodes}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_documented_example_in_any_encoding(encoding):
    text = json.dumps(TWO_NODES, indent=1).replace("\n", "\r\n")
    assert parse(text.encode(encoding)).answer(1) == {
        "makespan": 25,
        "nodes": {"n0": {"device": "b", "start": 0}, "n1": {"device": "b", "start": 16}},
    }


def test_small_problems_reach_the_optimum():
    random = Random(1)
    for _ in range(12):
        problem = random_problem(random, random.randint(2, 7), random.randint(1, 3))
        _, result = solved(problem, 6000)
        check(problem, result)
        assert result["makespan"] == optimum(problem, result["makespan"] + 1)


@pytest.mark.parametrize("nodes", [4, 9, 25, 70, 200])
def test_tight_memory_and_colocation_are_met(nodes):
    random = Random(nodes)
    for _ in range(8):
        problem = random_problem(random, nodes, random.randint(2, 6), constrained=True)
        check(problem, solved(problem, 1500)[1])


def test_tasks_that_cost_nothing_keep_their_order():
    random = Random(2)
    for _ in range(20):
        problem = random_problem(random, 70, 3)
        for item in problem["nodes"]:
            item["cost"] = [cost * (random.random() < 0.4) for cost in item["cost"]]
        for edge in problem["edges"]:
            edge["cost"] *= random.random() < 0.5
        check(problem, solved(problem, 300)[1])


def test_it_improves_on_heft_and_on_each_single_device():
    problem, result = solved(random_problem(Random(3), 120, 4), 8000)
    assert result["makespan"] < heft(problem).makespan
    for device in range(4):
        assert result["makespan"] < evaluate(problem, [device] * 120, range(120)).makespan


def test_a_budget_in_moves_repeats_and_reads_no_clock(monkeypatch):
    monkeypatch.delattr(time, "monotonic")
    problem = random_problem(Random(4), 80, 3)
    assert solved(problem, 2000)[1] == solved(problem, 2000)[1] != solved(problem, 2000, seed=1)[1]


def test_a_deep_model_is_cut_where_least_crosses():
    problem = {
        "devices": [{"name": name, "memory": 7} for name in "ab"],
        "nodes": [{"name": str(n), "cost": [1, 1], "memory": 1} for n in range(10)],
        "edges": [
            {"from": str(n), "to": str(n + 1), "cost": 2 if n == 3 else 50} for n in range(9)
        ],
    }
    assert solved(problem, 0)[1]["makespan"] == 12


def fan(route, machines):
    """One task, read by four others that are independent of one another."""
    tasks = (Task((1.0, 1.0)), *[Task((10.0, 10.0))] * 4)
    return Problem(machines, tasks, (Flow(0, (1, 2, 3, 4), 1.0),), ((route, route),) * 2)


def test_a_value_pays_its_toll_once_for_each_device():
    solution = solve(fan(LinkCost(toll=12.0), (Machine(0), Machine(1))), Budget(2000))
    assert (solution.makespan, solution.score) == (22, 34)


@pytest.mark.parametrize(
    "machines", [(Machine(0), Machine(0)), (Machine(0, overhead=25), Machine(1, overhead=25))]
)
def test_a_second_device_that_shares_a_core_or_costs_too_much_is_left_idle(machines):
    assert len(set(solve(fan(LinkCost(), machines), Budget(2000)).devices)) == 1


def test_a_preference_gives_way_only_to_a_larger_gain():
    for bias, used in ((3.0, 2), (30.0, 1)):
        problem = fan(LinkCost(), (Machine(0), Machine(1)))
        tasks = tuple(replace(task, bias=(bias, 0.0)) for task in problem.tasks)
        solution = solve(replace(problem, tasks=tasks), Budget(2000))
        assert len(set(solution.devices)) == used
        assert solution.devices[0] == 1


def changed(**parts):
    return json.dumps(TWO_NODES | parts)


def nodes(*costs, **common):
    return [{"name": f"n{index}", "cost": cost, **common} for index, cost in enumerate(costs)]


SMALL = [{"name": "a", "memory": 10}, {"name": "b", "memory": 10}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Not valid JSON"),
        ("[" * 100_000, "past the limit of 64 levels"),
        ("[]", "Expected `object`"),
        (changed(devices=[]), "devices"),
        (changed(devices=[{"name": "a"}, {"name": "a"}]), "2 devices are named 'a'"),
        (changed(nodes=nodes([1, 1]) * 2), "2 nodes are named 'n0'"),
        (changed(nodes=nodes([1, -1], [1, 1])), r"not negative.*nodes\[0\].cost\[1\]"),
        (changed(nodes=nodes([1, float("nan")], [1, 1])), r"nodes\[0\].cost\[1\]"),
        (changed(nodes=nodes([1, float("inf")], [1, 1])), r"nodes\[0\].cost\[1\]"),
        (changed(nodes=nodes([1, True], [1, 1])), r"nodes\[0\].cost\[1\]"),
        (changed(nodes=nodes([1], [1, 1])), "'n0' needs one cost for each of the 2"),
        (changed(nodes=nodes([1, 1], [1, 1], memroy=1)), "memroy"),
        (changed(edges=[{"from": "n0", "to": "n\n9", "cost": 1}]), "unknown node"),
        (changed(edges=[{"from": "n0", "to": "n0", "cost": 1}]), "cycle: 'n0' -> 'n0'"),
        (changed(nodes=nodes([None, None], [1, 1])), "No feasible device for node 'n0'"),
        (changed(nodes=nodes([None, 1], [1, None], colocate="g")), "colocated nodes 'n0', 'n1'"),
        (changed(devices=SMALL, nodes=nodes([1, 1], [1, 1], memory=11)), "needed is 11"),
        (changed(devices=SMALL, nodes=nodes(*[[1, 1]] * 3, memory=6)), "No placement fits"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_malformed_problem_gets_one_clear_line(text, words):
    with pytest.raises(InvalidArgumentError, match=words) as raised:
        parse(text.encode()).answer(1)
    assert "\n" not in str(raised.value)


def test_no_nodes_take_no_time():
    assert answer({"devices": [{"name": "a"}], "nodes": []}) == {"makespan": 0, "nodes": {}}


@pytest.mark.parametrize(
    ("rest", "message"),
    [('"edge": []', "no 'edges', but there is 'edge'"), ('"edges": [], "edges": []', "twice")],
)
def test_edges_cannot_be_lost_to_a_slip_in_their_key(rest, message):
    text = '{"devices": [{"name": "a"}], "nodes": [{"name": "n", "cost": [1]}], ' + rest + "}"
    with pytest.raises(InvalidArgumentError, match=message):
        parse(text.encode())
