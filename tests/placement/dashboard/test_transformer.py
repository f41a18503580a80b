"""What a new user would try, on a transformer that is placed, mirrored and pipelined.

The figures on the page are checked against the log's own, and against the model's arithmetic.
"""

import json
import re
import shutil
import time
from collections import OrderedDict
from urllib.parse import urlencode

import pytest
import torch
from playwright.sync_api import expect
from torch.utils.data import DataLoader

import dataflow as df
from tests.placement.dashboard.browsing import amount, rows, tab
from tests.placement.dashboard.models import BLOCKS, Transformer
from tests.placement.dashboard.runs import serving
from tests.placement.strategies.models import numpy_devices
from workers.cli import main
from workers.session import LocalSession

STEPS, WIDTH, TOKENS, BATCH = 10, 16, 8, 8
ACTIVATION = BATCH * TOKENS * WIDTH * 4
MATMUL = "block0/mlp/up/matmul"
VIEWS = "Overview", "Graph", "Timeline", "Ops", "Transfers", "Memory", "Curves", "Compare"


def slowly(rows):
    time.sleep(0.1)
    return torch.stack(rows)


def record_pytorch(logdir):
    """Two layers on OpenCL in bfloat16, fed by a loader that takes 100 ms a batch."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(32, 32, False), torch.nn.Linear(32, 32, False))
    model = torch.nn.Sequential(OrderedDict(layers=layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @df.torch.function(devices=1, logdir=logdir, precision="bfloat16", deterministic=True)
    def step(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for x in DataLoader(torch.full((32 * STEPS, 32), 0.01), 32, collate_fn=slowly):
        step(x)
    step.session.close()


@pytest.fixture(scope="module")
def logdir(browser, tmp_path_factory):
    logdir, ways = tmp_path_factory.mktemp("runs"), df.distribute
    for name, strategy, pins in [
        ("placed", None, ("CPU:0", "CPU:1", "CPU:1")),
        ("mirrored", ways.MirroredStrategy(), ("",) * BLOCKS),
        ("pipelined", ways.PipelineStrategy(microbatches=4), ("",) * BLOCKS),
    ]:
        options = {"devices": numpy_devices(2), "strategy": strategy, "deterministic": True}
        model = Transformer(WIDTH, TOKENS, BATCH, pins)
        model.train(STEPS, LocalSession, logdir=logdir / name, **options)
    record_pytorch(logdir / "pytorch")
    return logdir


@pytest.fixture(scope="module")
def server(logdir):
    with serving(logdir) as server:
        yield server


@pytest.fixture
def visit(page, server):
    return lambda run, **more: page.goto(f"{server.url}#{urlencode({'run': run} | more)}")


def logged(logdir, run):
    """A run's plan, and the timings that count, straight from its files."""
    (plan,), (journal,) = (logdir.glob(f"{run}/*/*.{x}") for x in ("plan.json", "jsonl"))
    records = map(json.loads, journal.read_text().splitlines())
    return json.loads(plan.read_text()), [x for x in records if x["kind"] == "timing"][-9:]


def group(page, name):
    return page.get_by_role("button", name=re.compile(f"^{name},"))


def test_a_pytorch_run_shows_its_causes_precision_and_share_of_the_peak(page, visit, logdir):
    visit("pytorch")
    causes = {label: cells for label, _, *cells in rows(page.locator("#causes"))}
    times = [amount(cells[0]) for cells in causes.values()]
    assert times == sorted(times, reverse=True)
    assert {"Tracing", "Planning", "Steps on the devices"} <= causes.keys()
    waiting = causes["Waiting for input"]
    assert amount(waiting[0]) >= 0.1 * (STEPS - 1)
    expect(page.locator(".findings li").first).to_contain_text(f"input: {waiting[2]} a step")

    visit("pytorch", view="ops", filter="bfloat16")
    products = rows(page.locator(".rows"))
    assert len(products) == 5
    assert all(re.fullmatch(r"\d+% flops", row[-1]) for row in products)
    page.get_by_label("Filter").fill("gradient layers.1.weight")
    expect(page.locator(".rows td.name")).to_have_text(["layers/1/mm_1gradient of layers/1/weight"])
    page.get_by_role("link", name="layers/1/mm_1", exact=True).click()
    kernel = page.locator(".kernel").first
    kernel.get_by_text("Kernel source").click()
    expect(kernel.locator("pre")).to_contain_text("kernel")
    source = kernel.locator("pre").inner_text()
    used = "vdpbf16ps" if "vdpbf16ps" in source else "no matrix instruction"
    expect(kernel).to_contain_text(f"It multiplies in bfloat16, with {used}")
    text = kernel.inner_text()
    seconds = amount(re.search(r"(\S+ \S+) measured", text)[1])
    speed, prefix = re.search(r"of peak: ([\d.]+) ([kMG])FLOP/s", text).groups()
    flops = float(speed) * {"k": 1e3, "M": 1e6, "G": 1e9}[prefix]
    assert flops * seconds == pytest.approx(2 * 32**3, rel=0.02)

    # A gradient is in its layer, and so is an update, though PyTorch's names do not say so.
    page.get_by_role("link", name="In the graph").click()
    clusters = page.locator(".cluster text")
    expect(clusters).to_contain_text(["layers", "1", "gradients"])
    page.get_by_label("Find an op").fill("update/add")
    page.keyboard.press("Enter")
    expect(page.locator("aside dl")).to_contain_text("Updateslayers/0/weight")
    expect(clusters).to_contain_text(["layers", "0", "weight"])


def test_a_pipelined_matmul_has_all_its_micro_batches_each_at_its_median(page, visit, logdir):
    plan, timings = logged(logdir, "pipelined")
    kernels = [
        (str(program["device"]), at)
        for program in plan["programs"]
        for at, step in enumerate(program["steps"])
        if MATMUL in step["ops"]
    ]
    lengths = [
        sorted(x["steps"][d][at][1] - x["steps"][d][at][0] for x in timings) for d, at in kernels
    ]
    assert len(kernels) == 4 and len(timings) >= 5
    visit("pipelined", view="ops", filter="block0/mlp/ split", op=MATMUL)
    measured = {row[0].split()[0]: row[7] for row in rows(page.locator(".rows"))}
    medians = sum(each[(len(each) - 1) // 2] for each in lengths)
    assert amount(measured[MATMUL]) == pytest.approx(medians, rel=0.01)
    assert measured["block0/mlp/Gelu"] == "fused"
    expect(page.locator(".kernel")).to_contain_text([f"micro-batch {n} of 4" for n in range(1, 5)])
    expect(page.locator("aside dl")).to_contain_text("Split on axis 0: 4 parts of [16, 64]")

    tab(page, "Overview")
    op, _, median, *_ = rows(page.locator("#costliest"))[0]
    findings = page.locator(".findings li").all_inner_texts()
    # One stage or the other is idle at the start and the end of any pipeline's step.
    assert any(re.search(r"CPU:\d waits", text) for text in findings)
    waiting = [row[-2 if row[0] != "Measured" else -1] for row in rows(page.locator(".devices"))]
    for text in findings:
        if found := re.search(r"CPU:(\d) waits (\d+%)", text):
            assert found[2] == waiting[1 + 2 * int(found[1])]
        assert "costliest" not in text or f"{op.split()[0]}: {median.splitlines()[0]}" in text
    tab(page, "Ops")
    first = rows(page.locator(".rows"))[0]
    assert (first[0].split()[0], first[7]) == (op.split()[0], median.splitlines()[0])


def test_the_pipelines_blocks_show_where_their_work_runs(page, visit, logdir):
    visit("pipelined", view="graph")
    notes = {"block0": "CPU:0", "block1": "CPU:0, CPU:1", "block2": "CPU:1"}
    for block, where in notes.items():
        note = re.compile(rf"^{where} · \S+ \S+ · 4 micro-batches$")
        expect(group(page, block).locator(".note")).to_have_text(note)
    sent = [
        x["bytes"] for x in logged(logdir, "pipelined")[0]["transfers"] if x["kind"] == "tensor"
    ]
    inside = amount(group(page, "block1").locator(".inside").text_content()[2:])
    assert inside == pytest.approx(2 * ACTIVATION, rel=0.01)
    for _ in ("closed", "open"):
        labels = page.locator(".edge.cut text, .box .inside").all_text_contents()
        assert sum(amount(x.lstrip("⇄ ")) for x in labels) == pytest.approx(sum(sent), rel=0.01)
        if not page.locator(".cluster").count():
            group(page, "block1").click()
            expect(page.locator(".cluster")).to_have_count(1)

    tab(page, "Timeline")
    page.get_by_label("Stretch the shorter").check()
    lane = page.get_by_role("group", name="CPU:1, Predicted").first
    expect(lane.locator(".pass").first).to_have_text(re.compile("^(F|forward )1$"))
    awaited = (
        r"^Idle for \S+ [µm]s\nIt awaits block1/\S+ \(\S+ kB, micro-batch 1 of 4\) from CPU:0$"
    )
    gaps = lane.locator(".gap").all()
    assert any(
        re.match(awaited, x.hover(force=True) or page.get_by_role("tooltip").inner_text())
        for x in gaps
    )


def test_a_crossing_through_a_reshape_is_drawn_once_with_its_tensor(page, visit):
    """Four ops of block1 read the reshape that ends block0."""
    visit("placed", view="graph", op="block1/attention/query/matmul")
    forward = page.locator(".edge.cut:not(.gradient)", has_text="block0/")
    expect(forward.locator("title")).to_have_text(
        re.compile(r"^block0/mlp/\w+: 4.1 kB, CPU:0 → CPU:1$")
    )
    expect(forward.locator("text")).to_have_text("4.1 kB")
    name = forward.locator("title").text_content().split(":")[0]
    forward.dispatch_event("click")
    expect(page.locator("aside h2")).to_have_text(name)
    expect(page.locator("aside dl")).to_contain_text("4.1 kB, CPU:0 → CPU:1")


def test_buckets_are_shown_with_their_members(page, visit):
    visit("mirrored")
    # Each block has six dense layers. Then there are the head's, and the embedding's table.
    gradients = 2 * (6 * BLOCKS + 1) + 1
    page.get_by_role("link", name=re.compile(r"gradients .*summed across CPU:0 and CPU:1")).click()
    expect(page.locator("#collectives")).to_contain_text("The adding is done on each of CPU:0 and")
    page.locator(".bucket summary").click()
    members = rows(page.locator(".bucket"))
    assert len(members) >= gradients - 1
    assert ["gradient of block2/mlp/down/kernel", "4.1 kB"] in [
        [name.splitlines()[-1], size] for name, size in members
    ]
    sent = [row for row in rows(page.locator(".rows")) if row[0].startswith("Bucket 1")]
    assert [row[1:4] for row in sorted(sent)] == [
        ["all-reduce", *x] for x in (["CPU:0", "CPU:1"], ["CPU:1", "CPU:0"])
    ]
    assert amount(sent[0][5]) == pytest.approx(sum(amount(size) for _, size in members), rel=0.01)
    page.locator(".bucket tr", has_text="block2/mlp/down/kernel").get_by_role("link").click()
    expect(page.locator("aside dl")).to_contain_text(
        "4.1 kB, CPU:1 → CPU:0, all-reduce, in Bucket 1"
    )
    expect(page.locator("aside dl")).to_contain_text("Partial sums: 2 parts")


def test_the_peak_of_memory_lists_what_is_alive(page, visit, logdir):
    visit("mirrored", view="memory")
    card = page.locator(".card").first
    peak = max(x["live_bytes"] for x in logged(logdir, "mirrored")[0]["programs"][0]["steps"])
    expect(card.locator(".textpoint")).to_contain_text("Peak")
    chart, point = card.locator(".chart").bounding_box(), card.locator(".point").bounding_box()
    page.mouse.click(chart["x"] + chart["width"] - 20, chart["y"] + chart["height"] / 2)
    expect(card.locator("h3")).to_contain_text("At step")
    # Or the two would be a double click.
    page.wait_for_timeout(500)
    page.mouse.click(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2)
    expect(card.locator("h3")).to_contain_text("At the peak")
    kinds = {row[0]: amount(row[2]) for row in rows(card.locator(".kinds"))}
    assert sum(kinds.values()) == pytest.approx(peak, rel=0.01)
    assert kinds["Optimiser and other state"] == pytest.approx(2 * kinds["Variables"], rel=0.01)
    assert {"Activations", "Gradients of variables"} & kinds.keys()
    sizes = [amount(size) for _, size in rows(card.locator(".tensors"))]
    assert sizes == sorted(sizes, reverse=True)


def test_search_reaches_every_match_and_back_keeps_the_place(page, visit, logdir):
    ops = logged(logdir, "placed")[0]["ops"]
    texts = [(op["name"], f"{op['name']} {op['kind']}".lower()) for op in ops]
    matches = [name for name, text in texts if "block1" in text and "matmul" in text]
    visit("placed", view="graph")
    expect(group(page, "block1")).to_be_visible()
    page.get_by_role("button", name="Zoom out").click()
    drawing = page.locator(".graph > g")
    closed = drawing.get_attribute("transform")
    group(page, "head").click()
    expect(page.locator(".cluster")).to_have_count(1)
    opened = drawing.get_attribute("transform")
    assert opened.split("scale")[1] == closed.split("scale")[1]

    page.keyboard.type("/block1 matmul")
    expect(page.locator(".results small")).to_have_text(f"1 of {len(matches)} ops")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(page.locator("aside h2")).to_have_text(matches[-1])
    expect(page.locator(".box.selected")).to_be_in_viewport()
    page.go_back()
    expect(page.locator(".cluster")).to_have_count(1)
    expect(drawing).to_have_attribute("transform", opened)

    tab(page, "Timeline")
    page.get_by_role("button", name="Zoom in").click()
    ticks = page.locator(".axis span").all_inner_texts()
    tab(page, "Ops")
    page.get_by_role("button", name="Size").click()
    expect(page.locator("th[aria-sort]")).to_have_text("Size")
    page.locator("#run").select_option("pytorch")
    tab(page, "Transfers")
    for _ in ("Transfers", "pytorch"):
        page.go_back()
    expect(page.locator("#run")).to_have_value("placed")
    expect(page.locator("th[aria-sort]")).to_have_text("Size")
    page.go_back()
    expect(page.locator(".axis span")).to_have_text(ticks)


def test_a_stale_link_names_what_is_missing(page, visit, server):
    page.goto(server.url)
    expect(page.locator("#run")).to_have_value("pytorch")
    page.locator("#run").select_option("placed")
    expect(page).to_have_title("placed · dataflow")
    page.go_back()
    expect(page).to_have_title("pytorch · dataflow")
    visit("pytorch", plan="old.7", view="ops", op="gone/op")
    expect(page.locator("#problems p")).to_contain_text(
        ["pytorch has no plan old.7. This is its plan 1.", "This plan has no op named gone/op."]
    )
    visit("deleted")
    expect(page.locator("#problems")).to_have_text(
        "There is no run named deleted. This is pytorch."
    )
    visit("pytorch", view="compare", vs="deleted")
    expect(page.locator(".missing")).to_have_text("There is no run named deleted.")


def test_compare_says_which_is_faster_and_why(page, visit, server):
    steps = {run["name"]: run["plans"][0] for run in server.ask("runs")}
    fast, slow = sorted(("mirrored", "pipelined"), key=lambda name: steps[name]["seconds"])
    verdict = f"Too close to call: {fast} takes"
    if is_clear := steps[fast]["quartiles"][1] < steps[slow]["quartiles"][0]:
        verdict = (
            f"{fast} is {steps[slow]['seconds'] / steps[fast]['seconds']:.2f}× as fast as {slow}"
        )
    visit("mirrored", view="compare", vs="pipelined")
    for other in ("pipelined", "mirrored"):
        expect(page.locator("#blocks .side").last).to_have_text(other)
        expect(page.locator("#verdict")).to_contain_text(verdict)
        assert not is_clear or page.locator("#why li").count() > 0
        blocks = {
            row[0]: row[1:3][:: 1 if other == "pipelined" else -1]
            for row in rows(page.locator("#blocks"))
        }
        assert blocks.keys() == {"embedding", "block0", "block1", "block2", "head", "Adam"}
        assert [re.findall(r"CPU:\d", x) for x in blocks["block2"]] == [
            ["CPU:0", "CPU:1"],
            ["CPU:1"],
        ]
        expect(page.locator("#differences .rows")).to_be_hidden()
        page.locator("#run").select_option(other)


def test_a_report_is_small_and_usable_in_narrow_windows(page, logdir, tmp_path):
    report = tmp_path / "report.html"
    for run in ("pipelined", "mirrored"):
        shutil.copytree(logdir / run, tmp_path / run)
    assert main(["report", str(tmp_path), "-o", str(report)]) == 0
    assert report.stat().st_size < 4e6
    page.goto(f"{report.as_uri()}#run=pipelined&vs=mirrored")
    # Whatever is wider than the box that it is in, and so is cut or must be scrolled to.
    cut = """() => [...document.querySelectorAll("html, header, nav, main, .card, aside")]
        .filter((x) => x.scrollWidth > x.clientWidth + 1).map((x) => x.innerText.slice(0, 40))"""
    ready = ".tile", ".box", ".span", ".rows", ".rows", ".point", ".trace", "#verdict"
    for view, selector in zip(VIEWS, ready, strict=True):
        tab(page, view)
        expect(page.locator(selector).first).to_be_attached()
        for width in (900, 390):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_function(f"() => ({cut})().length === 0")
    tab(page, "Ops")
    expect(page.get_by_role("button", name="Measured")).to_be_in_viewport(ratio=1)
    for close in (lambda: page.keyboard.press("Escape"), lambda: page.mouse.click(5, 700)):
        page.get_by_text("Export").click()
        expect(page.locator("#export div")).to_be_in_viewport(ratio=1)
        close()
        expect(page.locator("#export div")).to_be_hidden()
