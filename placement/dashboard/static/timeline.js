// One step: a lane for each device and link, predicted above measured.

import { button, fill, h } from "dashboard/dom.js";
import { bytes, chip, colour, duration } from "dashboard/format.js";
import { amend, go, route } from "dashboard/route.js";
import { onDrag } from "dashboard/viewport.js";

const NARROWEST_LABEL = 44;
const NARROWEST_HATCHING = 6;
const TICK_PIXELS = 110;

function deviceBars({ plan, analysis }, device, trace) {
  const critical = new Set(
    trace.critical_path.filter(([on]) => on === device).map(([, step]) => step),
  );
  const steps = plan.programs.find((program) => program.device === device)?.steps ?? [];
  return steps.map((step, index) => {
    const op = analysis.titles[device][index];
    const moves = step.edge !== null;
    const label = moves || !op ? `${step.kind} ${op ?? (moves ? "signal" : "")}` : op;
    return {
      span: trace.steps[device][index],
      op,
      ops: step.ops,
      label,
      moves,
      critical: critical.has(index),
    };
  });
}

function lanes(model) {
  const { plan } = model;
  const devices = plan.devices.map((_, device) => ({
    title: chip(plan, device),
    device,
    bars: (trace) => deviceBars(model, device, trace),
  }));
  const carried = plan.transfers
    .map((transfer, index) => ({ ...transfer, index }))
    .filter((each) => each.op);
  const byLink = Map.groupBy(carried, ({ source, destination }) => `${source} ${destination}`);
  const links = [...byLink.values()].map((transfers) => ({
    title: [chip(plan, transfers[0].source), "→ ", chip(plan, transfers[0].destination)],
    device: transfers[0].source,
    link: true,
    bars: (trace) =>
      transfers
        .map(({ index, op, bytes: moved }) => ({
          span: trace.transfers[index],
          op,
          ops: [op],
          label: `${op} (${bytes(moved)})`,
          moves: true,
        }))
        .sort((a, b) => a.span[0] - b.span[0]),
  }));
  return [...devices, ...links];
}

function ticks(from, to, pixels) {
  const rough = ((to - from) * TICK_PIXELS) / pixels;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const [unit, scale] = to >= 1 ? ["s", 1] : to >= 1e-3 ? ["ms", 1e3] : ["µs", 1e6];
  const found = [];
  for (let index = Math.ceil(from / step); index * step < to - rough / 2; index++) {
    found.push([index * step, `${Number((index * step * scale).toPrecision(7))} ${unit}`]);
  }
  return found;
}

export function timeline(root, { model }) {
  const { predicted, measured } = model.analysis;
  const traces = Object.entries({ Predicted: predicted, Measured: measured }).filter(
    ([, trace]) => trace,
  );
  const whole = Math.max(...traces.map(([, trace]) => trace.seconds), 1e-6);
  let [from, to] = [0, whole];
  const axis = h("div", { class: "axis" });
  const tracks = [];
  let selected = route().op;
  let cursor = null;

  function drawTrack({ element, bars, trace }, pixels) {
    const x = (time) => ((time - from) / (to - from)) * pixels;
    const drawn = [];
    let painted = -Infinity;
    for (const bar of bars) {
      const [left, right] = [Math.max(x(bar.span[0]), -2), Math.min(x(bar.span[1]), pixels + 2)];
      const chosen = bar.ops.includes(selected);
      // Of the many bars that may share a pixel, one is drawn.
      if (right < 0 || left > pixels || (right < painted + 1 && !chosen)) continue;
      painted = right;
      const kinds = [
        "span",
        bar.moves && (right - left > NARROWEST_HATCHING ? "moves" : "sliver"),
        bar.critical && "critical",
        chosen && "selected",
      ];
      const attributes = {
        class: kinds.filter(Boolean).join(" "),
        style: `left: ${left}px; width: ${Math.max(right - left - 1, 1.5)}px`,
        title: `${bar.label}\n${duration(bar.span[1] - bar.span[0])}${bar.critical ? ", on the critical path" : ""}`,
        onclick: () => bar.op && go({ op: bar.op }),
      };
      drawn.push(
        h(
          "div",
          attributes,
          right - left > NARROWEST_LABEL && bar.label.replace(/^gradients\//, "∇ "),
        ),
      );
    }
    const after = h("div", { class: "after", style: `left: ${Math.max(x(trace.seconds), 0)}px` });
    fill(element, drawn, after);
  }

  function draw() {
    const pixels = axis.clientWidth;
    if (!pixels) return;
    const left = (time) => `left: ${((time - from) / (to - from)) * pixels}px`;
    fill(
      axis,
      ticks(from, to, pixels).map(([time, text]) => h("span", { style: left(time) }, text)),
    );
    for (const track of tracks) drawTrack(track, pixels);
  }

  function showRange(start, length) {
    const span = Math.min(Math.max(length, whole / 1e5), whole);
    from = Math.min(Math.max(start, 0), whole - span);
    to = from + span;
    draw();
  }

  const zoom = (factor, at = 0.5) =>
    showRange(from + (to - from) * at * (1 - 1 / factor), (to - from) / factor);

  function onkeydown(event, bars) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "+" || event.key === "=") zoom(1.5);
    if (event.key === "-") zoom(1 / 1.5);
    if (!direction) return;
    event.preventDefault();
    const named = bars.filter((bar) => bar.op);
    const at = named.includes(cursor)
      ? named.indexOf(cursor)
      : named.findIndex((bar) => bar.op === selected);
    const next = named[at + direction];
    if (!next) return;
    cursor = next;
    if (next.span[0] < from || next.span[1] > to)
      showRange(next.span[0] - (to - from) / 2, to - from);
    amend({ op: next.op });
  }

  function laneRow(lane) {
    const rows = traces.map(([name, trace]) => {
      const bars = lane.bars(trace);
      const label = `${h("span", {}, lane.title).textContent}, ${name}. Arrow keys select a step.`;
      const access = { tabindex: 0, role: "group", "aria-label": label };
      const element = h("div", {
        class: `track ${name.toLowerCase()}`,
        ...access,
        onkeydown: (event) => onkeydown(event, bars),
      });
      tracks.push({ element, bars, trace });
      return [h("small", {}, name), element];
    });
    const attributes = {
      class: lane.link ? "lane link" : "lane",
      style: `--colour: ${colour(lane.device)}`,
    };
    return h(
      "div",
      attributes,
      h("div", { class: "who", style: `grid-row: span ${traces.length}` }, lane.title),
      rows,
    );
  }

  const chart = h(
    "div",
    { class: "card timeline" },
    h("div", { class: "lane ruler" }, h("div"), h("div"), axis),
    lanes(model).map(laneRow),
  );
  onDrag(chart, (dx) => showRange(from - (dx / axis.clientWidth) * (to - from), to - from));
  chart.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const at = (event.clientX - axis.getBoundingClientRect().left) / axis.clientWidth;
    zoom(Math.exp(-event.deltaY / 300), Math.min(Math.max(at, 0), 1));
  });
  const key = (kind, text) => h("span", {}, h("i", { class: `key ${kind}` }), text);
  const note = measured
    ? `The measured step, ${duration(measured.seconds)}, is the median of the latest that were timed kernel by kernel. That makes it a little slower than the others.`
    : "No step has been timed yet: the first run of a plan compiles it.";
  fill(
    root,
    h(
      "div",
      { class: "toolbar" },
      button("−", () => zoom(0.5), "Zoom out"),
      button("+", () => zoom(2), "Zoom in"),
      button("Whole step", () => showRange(0, whole)),
      h("span", { class: "muted" }, "Ctrl and the wheel zoom. Drag to pan."),
      h(
        "div",
        { class: "legend" },
        key("compute", "Kernel"),
        key("transfer", "Transfer"),
        key("idle", "Idle"),
        h("span", {}, h("i", { class: "line critical" }), "Critical path"),
      ),
    ),
    chart,
    h("p", { class: "muted" }, note),
  ).classList.add("page", "broad");
  const observer = new ResizeObserver(draw);
  observer.observe(axis);
  return {
    routed() {
      if (selected === route().op) return;
      selected = route().op;
      draw();
    },
    closed: () => observer.disconnect(),
  };
}
