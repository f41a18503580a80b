"""The lists of switches, the code that asks for them and the manual agree."""

import re
from pathlib import Path

import pytest

import dataflow as df
from dataflow.support import switches

ROOT = Path(__file__).parents[3]


def asked_for(function, also=""):
    sources = (
        x for top in ("dataflow", "placement", "workers") for x in (ROOT / top).rglob("*.py")
    )
    call = re.compile(rf'(?:switches\.{function}(?:\(|, \(){also})\s*((?:"\w+"(?:, )?)+)')
    found = (words for path in sources for words in call.findall(path.read_text()))
    return {word for words in found for word in re.findall(r"\w+", words)}


def test_the_lists_hold_exactly_what_the_code_asks_for():
    assert asked_for("enabled", also=r"|\bswitch=") == set(switches.OPTIMISATIONS)
    assert asked_for("debugging") | {"all"} == set(switches.TOPICS)


def test_every_switch_is_on_a_page_that_speaks_of_its_variable():
    pages = [x.read_text() for x in (ROOT / "docs").glob("*.md") if x.name != "reference.md"]
    manual = "".join(page for page in pages if "DATAFLOW_DISABLE" in page)
    assert [x for x in switches.OPTIMISATIONS if not re.search(f"[`=]{x}`", manual)] == []
    for words in re.findall(r"DATAFLOW_DISABLE=([\w,]+)", manual):
        assert words == "a,b" or set(words.split(",")) <= set(switches.OPTIMISATIONS)


@pytest.mark.parametrize(
    ("variable", "text", "said"),
    [
        ("DATAFLOW_DISABLE", "ray,fusoin", "no switch 'fusoin'. Did you mean 'fusion'"),
        ("DATAFLOW_DISABLE", "ray,SKIP-ZEROS", "Did you mean 'skip_zeros'"),
        ("DATAFLOW_DISABLE", "ray,1", "It takes .*winograd"),
        ("DATAFLOW_DEBUG", "plans", "DATAFLOW_DEBUG has no switch 'plans'. Did you mean 'plan'"),
    ],
)
def test_a_misspelt_switch_is_an_error(variable, text, said, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "ray")
    monkeypatch.setenv(variable, text)
    devices = [df.LogicalDevice("CPU", driver="numpy")]
    with (
        pytest.raises(df.errors.InvalidArgumentError, match=said),
        df.Session(devices=devices) as s,
    ):
        s.run(df.constant(1.0) + df.Variable(2.0))


def test_spaces_and_empty_words_do_no_harm(monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", ", fusion  winograd,")
    assert [x for x in switches.OPTIMISATIONS if not switches.enabled(x)] == ["fusion", "winograd"]
