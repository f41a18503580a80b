from html.parser import HTMLParser

import networkx
import pytest

import dataflow as df
from tests.placement.dashboard.runs import HOSTILE_SCOPE, two_towers


@pytest.fixture
def plan(local_session):
    fetches, feeds = two_towers(HOSTILE_SCOPE, right="CPU:1")
    return local_session(devices=[df.LogicalDevice("CPU")] * 2).plan(fetches[0], feeds)


def test_networkx_reads_the_graphml(plan):
    graph = networkx.parse_graphml(plan.to_graphml())
    graph = networkx.relabel_nodes(graph, dict(graph.nodes(data="name")))
    assert graph.nodes[f"{HOSTILE_SCOPE}/product"]["reason"] == "hint_overruled"
    assert graph.nodes["right/product"]["device"] == "CPU:1"
    assert graph.edges["right/product", "head/add"]["bytes"] == 8 * 16 * 4
    assert graph.edges["right/w", "right/product"]["bytes"] == 0


def test_a_notebook_shows_names_as_text(plan):
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(plan._repr_html_())
    assert tags.isdisjoint({"script", "img"})
    assert {f"{HOSTILE_SCOPE}/product", "CPU:1", "It is pinned to /device:CPU:1."} <= set(texts)
