"""Strings among the arguments, which take a trace each only if the step reads them."""

import pytest
import torch

from tests.dataflow.torch.function.scripts import agrees, traces


def test_text_that_is_only_carried_takes_no_more_traces():
    def script(decorator):
        names = []

        @decorator
        def step(batch, name):
            batch = {k: x.to("cpu") if hasattr(x, "to") else x for k, x in batch.items()}
            names.append(name)
            return batch["x"] * 2, batch["ids"]

        for rows in range(2, 10):
            ids = [f"{rows}.{x}" for x in range(rows)]
            yield step({"x": torch.randn(rows), "ids": ids}, f"batch {rows}")
        yield names

    (step,) = agrees(script)
    assert traces(step) == 2


def test_a_list_that_is_walked_keeps_its_strings_unread():
    def script(decorator):
        step = decorator(lambda x, ids: (x * len(ids), list(reversed(ids))))
        for at in range(8):
            yield step(torch.ones(2), [f"a{at}", f"b{at}"])

    (step,) = agrees(script)
    assert traces(step) == 2


def swallowing(text):
    try:
        return float(text)
    except BaseException:
        return 0.0


@pytest.mark.parametrize(
    "use",
    [
        lambda text: text == "2",
        lambda text: {"1": 1, "2": 2, "3": 3}[text],
        lambda text: text in "12",
        lambda text: text.startswith("2"),
        lambda text: type(text) is str,
        lambda text: f"{text}!",
        lambda text: "-".join(["a", text]),
        swallowing,
    ],
)
def test_text_that_is_read_takes_effect(use):
    def script(decorator):
        step = decorator(lambda x, text: (x + 1, use(text)))
        for text in "1232":
            yield step(torch.ones(2), text)

    agrees(script)
