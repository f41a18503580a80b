// One step: a lane for each device and link, predicted above measured.

import { button, fill, h, refill } from "dashboard/dom.js";
import { colour, count, duration } from "dashboard/format.js";
import { lanes, passes } from "dashboard/lanes.js";
import { amend, go, memo, route } from "dashboard/route.js";
import { onDrag } from "dashboard/viewport.js";

const NARROWEST_LABEL = 44;
const NARROWEST_HATCHING = 6;
const NARROWEST_PASS = 16;
const TICK_PIXELS = 110;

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
  const kept = memo("timeline");
  const axis = h("div", { class: "axis" });
  const chart = h("div", { class: "card timeline" });
  const note = h("p", { class: "muted" });
  const tip = h("div", { class: "tip", role: "tooltip", hidden: true });
  let [from, to, whole] = [0, 1, 1];
  let [tracks, built] = [[], null];
  let selected = route().op;
  let cursor = null;

  const stretch = h("input", { type: "checkbox", onchange: () => draw() });
  const stretchOf = (trace) => (stretch.checked && trace.seconds ? whole / trace.seconds : 1);

  function showTip(text, x, y) {
    fill(tip, text).hidden = false;
    tip.style.left = `${Math.max(Math.min(x + 12, innerWidth - tip.offsetWidth - 8), 8)}px`;
    tip.style.top = `${Math.min(y + 16, innerHeight - tip.offsetHeight - 8)}px`;
  }

  function hideTip() {
    tip.hidden = true;
  }

  function drawTrack({ element, bars, trace }, pixels) {
    const x = (time) => ((time * stretchOf(trace) - from) / (to - from)) * pixels;
    const ends = ({ span }) => [Math.max(x(span[0]), -2), Math.min(x(span[1]), pixels + 2)];
    const drawn = [];
    const painted = { critical: -Infinity, other: -Infinity };
    for (const bar of bars) {
      const [left, right] = ends(bar);
      const chosen = bar.ops.includes(selected);
      // Of the many bars of a kind that may share a pixel, one is drawn.
      const kind = bar.critical ? "critical" : "other";
      const isHidden = right < (bar.isGap ? left : painted[kind]) + 1;
      if (right < 0 || left > pixels || (isHidden && !chosen)) continue;
      if (!bar.isGap) painted[kind] = right;
      const kinds = [
        bar.isGap ? "gap" : "span",
        bar.moves && (right - left > NARROWEST_HATCHING ? "moves" : "sliver"),
        bar.critical && "critical",
        chosen && "selected",
      ];
      const point = (event) => showTip(bar.text, event.clientX, event.clientY);
      const attributes = {
        class: kinds.filter(Boolean).join(" "),
        style: `left: ${left}px; width: ${Math.max(right - left - 1, 1.5)}px`,
        onpointermove: point,
        onpointerdown: point,
        onclick: () => bar.op && go({ op: bar.op }),
      };
      const label = right - left > NARROWEST_LABEL && bar.label?.replace(/^gradients\//, "∇ ");
      drawn.push(h("div", attributes, label));
    }
    for (const pass of passes(bars)) {
      const [left, right] = ends(pass);
      if (right - left < NARROWEST_PASS) continue;
      const short = pass.label.replace(/^(.)\w+ /, (_, letter) => letter.toUpperCase());
      const style = `left: ${left}px; width: ${right - left - 1}px`;
      drawn.push(h("div", { class: "pass", style }, right - left > 70 ? pass.label : short));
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
    kept.set(span < whole ? [from, to] : null);
    draw();
  }

  const zoom = (factor, at = 0.5) =>
    showRange(from + (to - from) * at * (1 - 1 / factor), (to - from) / factor);

  /** The arrows also stop at each wait for a tensor, and say what the pointer would. */
  function onkeydown(event, bars, trace) {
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
    const [start, end] = next.span.map((time) => time * stretchOf(trace));
    if (start < from || end > to) showRange(start - (to - from) / 2, to - from);
    const { left, width, bottom } = event.currentTarget.getBoundingClientRect();
    showTip(next.text, left + (width * (start - from)) / (to - from), bottom - 12);
    amend({ op: next.op });
  }

  function laneRow(lane, traces) {
    const rows = traces.map(([name, trace]) => {
      const bars = lane.bars(trace);
      const label = `${h("span", {}, lane.title).textContent}, ${name}. Arrow keys select a step.`;
      const access = { tabindex: 0, role: "group", "aria-label": label, "data-key": label };
      const element = h("div", {
        class: `track ${name.toLowerCase()}${bars.some((bar) => bar.pass) ? " passes" : ""}`,
        ...access,
        onkeydown: (event) => onkeydown(event, bars, trace),
        onpointerleave: (event) => event.pointerType === "mouse" && hideTip(),
        onblur: hideTip,
      });
      tracks.push({ element, bars, trace });
      return [h("small", {}, name), element];
    });
    const attributes = {
      class: lane.link ? "lane link" : "lane",
      style: `--colour: ${colour(lane.device)}; --rows: ${traces.length}`,
    };
    return h("div", attributes, h("div", { class: "who" }, lane.title), rows);
  }

  function restore() {
    [from, to] = kept.get() ?? [0, whole];
    draw();
  }

  function build() {
    const { predicted, measured } = model.analysis;
    const traces = Object.entries({ Predicted: predicted, Measured: measured }).filter(
      ([, trace]) => trace,
    );
    whole = Math.max(...traces.map(([, trace]) => trace.seconds), 1e-6);
    [tracks, built] = [[], model.analysis];
    refill(
      chart,
      h("div", { class: "lane ruler" }, h("div", { class: "who" }), h("small"), axis),
      lanes(model).map((lane) => laneRow(lane, traces)),
    );
    fill(
      note,
      measured
        ? `The measured step, ${duration(measured.seconds)}, is the median of ${count(measured.medians.samples, "step")} timed kernel by kernel. Timing slows a step a little, so the overview may differ.`
        : "No step has been timed yet: the first run of a plan compiles it.",
    );
    restore();
  }

  onDrag(chart, (dx) => showRange(from - (dx / axis.clientWidth) * (to - from), to - from));
  chart.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const at = (event.clientX - axis.getBoundingClientRect().left) / axis.clientWidth;
    zoom(Math.exp(-event.deltaY / 300), Math.min(Math.max(at, 0), 1));
  });
  const key = (kind, text) => h("span", {}, h("i", { class: `key ${kind}` }), text);
  fill(
    root,
    h(
      "div",
      { class: "toolbar" },
      button("−", () => zoom(0.5), "Zoom out"),
      button("+", () => zoom(2), "Zoom in"),
      button("Whole step", () => showRange(0, whole)),
      h("label", { title: "The axis is then the longer one's" }, stretch, "Stretch the shorter"),
      h(
        "span",
        { class: "muted" },
        "Ctrl and the wheel zoom. Drag to pan. Point at a gap to see its cause.",
      ),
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
    note,
    tip,
  ).classList.add("page", "broad");
  build();
  const observer = new ResizeObserver(draw);
  observer.observe(axis);
  return {
    routed() {
      selected = route().op;
      restore();
    },
    refreshed: () => built !== model.analysis && build(),
    closed: () => observer.disconnect(),
  };
}
