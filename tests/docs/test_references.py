"""What the manual points to exists: pages, headings, source files, commands and their flags."""

import json
import re
import shlex
from itertools import pairwise

import pytest

from tests.docs.pages import PAGES, ROOT, blocks, stem, tokens, with_blocks
from workers import cli

SOURCE = re.compile(r"(dataflow|placement|workers|tests|examples|benchmarks|docs)/[\w./-]*")


def anchors(page):
    titles = [b.content for a, b in pairwise(tokens(page)) if a.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def commands(page):
    for block in blocks(page, "sh"):
        for line in block.content.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            while words and re.match(r"[A-Z_]+=", words[0]):
                del words[0]
            if words:
                yield words


@pytest.mark.parametrize("page", PAGES, ids=stem)
def test_links_and_paths_lead_somewhere(page):
    for token in tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link
        if token.type in ("code_inline", "fence"):
            for word in filter(SOURCE.fullmatch, token.content.split()):
                assert (ROOT / word).exists(), word


@pytest.mark.parametrize("page", with_blocks("sh"), ids=stem)
def test_commands_take_what_they_are_given(page):
    """They install drivers, need other hosts or take minutes, so they are read and not run."""
    for program, *words in commands(page):
        if program == "dataflow":
            cli.parser().parse_args(words)
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text("utf-8")
        elif program == "python":
            script = words[1].replace(".", "/") + ".py" if words[0] == "-m" else words[0]
            if not (ROOT / script).exists():
                script = script.removesuffix(".py") + "/__main__.py"
            for flag in re.findall(r"--[a-z-]+", " ".join(words)):
                assert f'"{flag}"' in (ROOT / script).read_text("utf-8"), (script, flag)


def test_the_placement_problem_gives_the_answer_shown(tmp_path, capsys):
    problem, answer = blocks(ROOT / "docs/placement.md", "json")
    (tmp_path / "problem.json").write_text(problem.content, "utf-8")
    assert cli.main(["place", str(tmp_path / "problem.json")]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(answer.content)
