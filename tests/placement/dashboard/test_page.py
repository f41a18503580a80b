"""The page in headless Chromium, on runs that Ray's workers recorded."""

import json
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import dataflow as df
from tests.formats.programs import VERSION_1
from tests.placement.dashboard.browsing import rows, tab
from tests.placement.dashboard.runs import HOSTILE, HOSTILE_SCOPE, record, serving, two_towers
from tests.placement.models import Deep
from tests.placement.strategies.models import numpy_devices
from workers.cli import main


@pytest.fixture(scope="module")
def logdir(browser, tmp_path_factory):
    logdir = tmp_path_factory.mktemp("runs")
    record(logdir / HOSTILE, scope=HOSTILE_SCOPE)
    record(logdir / "together", right="CPU:0")
    record(logdir / "apart")
    return logdir


@pytest.fixture(scope="module")
def server(logdir):
    with serving(logdir) as server:
        yield server


@pytest.fixture(scope="module")
def report(logdir, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    assert main(["report", str(logdir), "-o", str(path)]) == 0
    return path.as_uri()


@pytest.fixture(params=["server", "report"])
def address(request):
    given = request.getfixturevalue(request.param)
    return getattr(given, "url", given)


def visit(page, url, **selection):
    page.goto(f"{url}#{urlencode({'run': 'apart'} | selection)}")


def test_one_click_from_the_overview_says_why_a_hint_gave_way(page, address):
    page.goto(address)
    expect(page.locator("#run")).to_have_value("apart")
    expect(page.locator("#measured")).to_have_text(re.compile(r"\d [µm]?s"))
    expect(page.locator(".devices tbody")).to_contain_text(["CPU:0", "CPU:1"])
    page.get_by_role("link", name="left/product asked for GPU:7").click()
    for _ in ("clicked", "reloaded"):
        expect(page.locator("#reason")).to_contain_text("no such device")
        expect(page.locator(".box.selected")).to_contain_text("product")
        facts = page.locator("aside dl")
        expect(facts).to_contain_text(re.compile(r"Runs onCPU:\dAsked for\S*GPU:7, as a hint"))
        expect(facts).to_contain_text(re.compile(r"float32\[8, 16\].*runs\.py:\d+"))
        page.reload()
    expect(page.locator(".alternatives tr")).to_have_count(2)
    page.get_by_text("Kernel source").first.click()
    expect(page.locator("aside pre").first).to_contain_text("kernel")


def test_the_overview_shows_the_plans_that_auto_strategy_compared(page, local_session, tmp_path):
    model, report = Deep(width=8, layers=2), tmp_path / "report.html"
    strategy = df.distribute.AutoStrategy()
    with local_session(devices=numpy_devices(2), strategy=strategy, logdir=tmp_path) as sess:
        sess.run(model.step, model.feeds())
    assert main(["report", str(tmp_path), "-o", str(report)]) == 0
    page.goto(report.as_uri())
    names = [r"one device \(chosen\)", "placement", "mirrored", "pipelined", "sharded"]
    rows = [re.compile(rf"^{name}(about )?[\d.]+\s[µm]s(about )?[\d.]+\s.?B$") for name in names]
    expect(page.locator("#rivals tr")).to_contain_text(rows)


def test_names_show_as_text(page, address):
    op = f"{HOSTILE_SCOPE}/product"
    visit(page, address, run=HOSTILE)
    expect(page.locator("#run option:checked")).to_have_text(HOSTILE)
    page.locator(".findings a", has_text=f"{op} asked").click()
    expect(page.locator("aside h2")).to_have_text(op)
    expect(page.locator(".cluster title").first).to_contain_text(HOSTILE)
    for view, selector, text in [
        ("Timeline", ".span.selected", ""),
        ("Ops", "tr.selected", op),
        ("Transfers", ".rows", "right/product"),
        ("Memory", ".chart .trace", ""),
        ("Curves", ".card:has(.trace) h2", HOSTILE_SCOPE),
        ("Compare", "#verdict", HOSTILE),
    ]:
        tab(page, view)
        expect(page.locator(selector).first).to_contain_text(text)
        assert page.locator("body script, .body img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_the_graph_opens_closes_and_searches_by_keyboard(page, server):
    visit(page, server.url, view="graph")
    expect(page.locator(".edge.cut").filter(has_text="512 B").first).to_be_attached()
    expect(page.locator(".cluster")).to_have_count(0)
    page.get_by_role("button", name=re.compile("^right,")).press("Enter")
    expect(page.get_by_role("button", name="Close right")).to_be_focused()
    expect(page.get_by_role("button", name=re.compile("^gradients"))).to_have_count(1)
    page.keyboard.press("Enter")
    expect(page.locator(".cluster")).to_have_count(0)
    page.keyboard.type("/RIGHT/prod\n")
    expect(page.locator("#reason")).to_contain_text("pinned to /device:CPU:1")
    expect(page.locator(".box.selected")).to_be_in_viewport()


def test_the_timeline_leads_to_the_graph(page, server):
    visit(page, server.url, view="timeline")
    expect(page.locator(".link .who").filter(has_text="CPU:1→ CPU:0")).to_have_count(1)
    for track in ("predicted", "measured"):
        expect(page.locator(f".{track} .critical").first).to_be_attached()
    page.get_by_role("group", name="CPU:1, Measured").first.press("ArrowRight")
    name = page.locator("aside h2").inner_text()
    page.get_by_role("link", name="In the graph").click()
    expect(page.locator(".box.selected title")).to_contain_text(name)


def test_tables_filter_and_sort_and_two_runs_compare(page, server):
    names = page.locator(".rows td:first-child")
    visit(page, server.url)
    page.get_by_role("link", name="Hint overruled").click()
    page.get_by_role("button", name="Op", exact=True).click()
    expect(names).to_have_text(["left/product", "left/w"])
    page.get_by_role("button", name="Op").first.click()
    expect(names).to_have_text(["left/w", "left/product"])
    tab(page, "Compare")
    page.get_by_label("Compare with").select_option("together")
    page.get_by_label("Filter").fill("pinned right/w")
    expect(page.locator(".rows tbody tr")).to_have_text(["right/wCPU:1PinnedCPU:0Pinned"])


def test_exports_download_and_graphviz_reads_the_dot(page, server):
    def download(label):
        page.get_by_text("Export").click()
        with page.expect_download() as downloading:
            page.get_by_role("button", name=label).click()
        return Path(downloading.value.path()).read_text()

    visit(page, server.url, run=HOSTILE)
    events = json.loads(download("Chrome trace"))["traceEvents"]
    assert {x["pid"] for x in events if x["name"] == f"{HOSTILE_SCOPE}/product"} == {1, 2}
    draw = """async (dot) => {
        const { Graphviz } = await import("./static/library/graphviz.js");
        const svg = new DOMParser().parseFromString((await Graphviz.load()).dot(dot), "text/html");
        return [...svg.querySelectorAll("text")].map((text) => text.textContent);
    }"""
    assert {f"{HOSTILE_SCOPE}/product", "CPU:1", "512 B"} <= set(
        page.evaluate(draw, download("DOT"))
    )


def test_the_theme_follows_the_system_until_one_is_chosen(page, server):
    page.emulate_media(color_scheme="dark")
    visit(page, server.url)
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    expect(page.locator("#steps")).to_be_visible()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_a_live_run_appears_and_advances(page, tmp_path):
    fetches, feeds = two_towers()
    with serving(tmp_path) as server:
        page.goto(server.url)
        expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
        with df.Session(devices=[df.LogicalDevice("CPU")] * 2, logdir=tmp_path / "live") as sess:
            for steps in ("1", "2"):
                sess.run(fetches, feeds)
                expect(page.locator("#steps")).to_have_text(steps)
            expect(page.locator("#state")).to_have_text("Live")
            tab(page, "Curves")
            expect(page.locator(".latest").first).to_contain_text("at step 1")
            sess.run(fetches, feeds)
            expect(page.locator(".chart").first.locator(".point")).to_have_count(3)
        expect(page.locator("#state")).to_have_text("Finished")
        with open(next(tmp_path.glob("live/*/*.jsonl")), "a") as journal:
            journal.write('{"kind":"poi')
        expect(page.locator("#problems")).to_contain_text("half written")
        page.goto("about:blank")


def test_views_catch_up_with_a_live_run_and_after_a_lost_connection(page, logdir, tmp_path):
    shutil.copytree(logdir / "apart", tmp_path / "apart")
    fetches, feeds = two_towers()
    two = [df.LogicalDevice("CPU")] * 2
    with serving(tmp_path) as server, df.Session(devices=two, logdir=tmp_path / "live") as sess:
        sess.run(fetches, feeds)
        visit(page, server.url, run="live", view="graph", op="right/product")
        predicted = page.locator(".box.selected .note").text_content()
        sess.run(fetches, feeds)
        expect(page.locator(".kernel").first).to_contain_text("measured")
        measured = re.search(r"Time(\S+ \S+) ", page.text_content("aside dl"))[1]
        expect(page.locator(".box.selected .note")).to_have_text(f"CPU:1 · {measured}")
        assert measured not in predicted

        tab(page, "Compare")
        step = rows(page.locator("#figures"))[0][1]
        page.context.set_offline(True)
        expect(page.locator("#state")).to_have_text("Offline")
        for _ in range(4):
            sess.run(fetches, feeds)
        page.context.set_offline(False)
        expect(page.locator("#figures td").nth(1)).not_to_have_text(step, use_inner_text=True)
        expect(page.locator("#problems")).to_be_empty()

        page.context.set_offline(True)
        tab(page, "Memory")
        tab(page, "Curves")
        expect(page.locator("#state")).to_have_text("Offline")
        page.context.set_offline(False)
        expect(page.locator(".chart").first.locator(".point")).to_have_count(6)
        page.goto("about:blank")


def test_a_log_of_the_first_release_opens_in_every_view(page, tmp_path):
    assert main(["report", str(VERSION_1 / "run"), "-o", str(tmp_path / "report.html")]) == 0
    page.goto(f"{(tmp_path / 'report.html').as_uri()}#op=product")
    for view, selector, text in [
        ("Overview", "#costliest", "product"),
        ("Graph", ".box.selected", "product"),
        ("Timeline", ".measured .span.selected", ""),
        ("Ops", "tr.selected", "product"),
        ("Transfers", ".rows", "feed"),
        ("Memory", ".textpoint", "Peak"),
        ("Curves", ".card:has(.trace) h2", "loss"),
    ]:
        tab(page, view)
        expect(page.locator(selector).first).to_contain_text(text)
    expect(page.locator("#problems")).to_be_empty()
