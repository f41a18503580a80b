// What each device holds as the step goes on, and the tensors alive at its peak.

import { plain, plot, release, resolved } from "dashboard/charts.js";
import { breakable, button, card, fill, h, refill } from "dashboard/dom.js";
import { bytes, chip, colour, count, joined, portion, typeOf } from "dashboard/format.js";
import { href, memo } from "dashboard/route.js";

const KINDS = {
  variable: "Variables",
  state: "Optimiser and other state",
  activation: "Activations",
  gathered: "Variables from other devices",
  gradient: "Gradients of activations",
  update: "Updates",
  input: "Inputs",
  scratch: "Scratch",
  constant: "Constants",
};
const LISTED = 10;

function kindName(model, { kind, op }) {
  if (kind === "gradient" && model.ops.get(op)?.weight) return "Gradients of variables";
  return KINDS[kind] ?? kind;
}

const total = (tensors) => tensors.reduce((sum, tensor) => sum + tensor.bytes, 0);
const peakOf = (steps) =>
  steps.reduce((best, step, at) => (step.live_bytes > steps[best].live_bytes ? at : best), 0);

function byKind(model, tensors) {
  const row = ([kind, some]) => {
    const share = total(some) / total(tensors);
    const length = h("span", { class: "compute", style: `width: ${100 * share}%` });
    return h(
      "tr",
      {},
      h("td", {}, kind),
      h("td", { class: "wide" }, h("div", { class: "bar" }, length)),
      [bytes(total(some)), portion(share)].map((text) => h("td", { class: "number" }, text)),
    );
  };
  const kinds = [...Map.groupBy(tensors, (tensor) => kindName(model, tensor))];
  kinds.sort((a, b) => total(b[1]) - total(a[1]));
  return h("table", { class: "kinds" }, h("tbody", {}, kinds.map(row)));
}

function bySize(model, tensors, limit, more) {
  const row = (tensor) => {
    const [{ op, shape }, kind] = [tensor, kindName(model, tensor)];
    const name = breakable(op ?? kind);
    const purpose = model.ops.get(op)?.weight && model.purpose(op);
    const about = joined(
      [purpose || kind, shape && typeOf(tensor), model.microbatch(tensor)],
      " · ",
    );
    const link = model.ops.has(op) ? h("a", { href: href({ op }) }, name) : name;
    return h(
      "tr",
      {},
      h("td", { class: "name stacks" }, h("span", {}, link), h("small", {}, about)),
      h("td", { class: "number" }, bytes(tensor.bytes)),
    );
  };
  const sorted = tensors.toSorted((a, b) => b.bytes - a.bytes);
  const rest = sorted.slice(limit);
  return h(
    "div",
    {},
    h("table", { class: "tensors" }, h("tbody", {}, sorted.slice(0, limit).map(row))),
    rest.length > 0 && button(`${count(rest.length, "more tensor")}, ${bytes(total(rest))}`, more),
  );
}

function section(model, { device, steps, tensors }) {
  const { peak_bytes: allocated, memory_limit: limit } = model.plan.devices[device];
  const [chart, alive] = [h("div", { class: "chart" }), h("div", { class: "alive" })];
  const [peak, chosen] = [peakOf(steps), memo(`memory ${device}`)];
  const title = (at) => model.cargo(steps[at], model.analysis.titles[device][at] ?? steps[at].kind);
  let listed = LISTED;

  function choose(at) {
    chosen.set(at);
    draw();
  }

  function list(at) {
    const held = tensors?.filter(({ first, last }) => first <= at && at <= last);
    const more = () => {
      listed *= 10;
      list(at);
    };
    const when = at === peak ? "At the peak" : `At step ${at + 1} of ${steps.length}`;
    const during = joined([`during ${title(at)}`, model.microbatch(steps[at])]);
    refill(
      alive,
      h(
        "div",
        { class: "toolbar" },
        h(
          "h3",
          {},
          `${when}: ${bytes(steps[at].live_bytes)} `,
          h("span", { class: "muted" }, during),
        ),
        at !== peak && button("Show the peak", () => choose(peak)),
      ),
      held
        ? h("div", { class: "pair" }, byKind(model, held), bySize(model, held, listed, more))
        : h("p", { class: "muted" }, "The version that recorded this run did not list tensors."),
    );
  }

  async function draw() {
    const at = chosen.get() ?? peak;
    list(at);
    const [tint, ink] = [resolved(colour(device)), resolved("var(--text)")];
    const starts = [...model.trace.steps[device].map(([start]) => start), model.trace.seconds];
    const x = starts.map((time) => time * 1e3);
    const y = [...steps, steps.at(-1)].map((step) => step.live_bytes);
    const line = {
      x,
      y,
      text: [...steps.map((_, index) => plain(title(index))), "end"],
      hovertemplate: "%{text}<br>%{y:.3s}B<extra></extra>",
      mode: "lines",
      line: { shape: "hv", color: tint },
      fill: "tozeroy",
      fillcolor: `${tint}33`,
    };
    const marker = {
      x: [x[peak]],
      y: [y[peak]],
      text: [`Peak, ${bytes(y[peak])}`],
      hoverinfo: "none",
      mode: "markers+text",
      textposition: x[peak] > x.at(-1) / 2 ? "top left" : "top right",
      textfont: { color: ink },
      marker: { size: 12, color: ink },
      cliponaxis: false,
    };
    const level = (height, text, dash, textposition) => ({
      type: "line",
      xref: "paper",
      x0: 0,
      x1: 1,
      y0: height,
      y1: height,
      line: { color: resolved("var(--muted)"), width: 1, dash },
      label: { text, textposition, yanchor: "bottom" },
    });
    // A limit far above the rest would flatten the curve.
    const near = limit <= 2 * allocated;
    const cursor = { type: "line", yref: "paper", x0: x[at], x1: x[at], y0: 0, y1: 1 };
    const shapes = [
      level(allocated, "Allocated", "dash", x[peak] > x.at(-1) / 2 ? "start" : "end"),
      near && level(limit, "Limit", "solid", "middle"),
      { ...cursor, line: { color: ink, width: 1 } },
    ].filter(Boolean);
    await plot(chart, [line, marker], {
      x: { ticksuffix: " ms", range: [0, x.at(-1)], exponentformat: "none" },
      y: { ticksuffix: "B", range: [0, 1.12 * (near ? limit : allocated)] },
      shapes,
    });
    chart.removeAllListeners?.("plotly_click");
    chart.on?.("plotly_click", ({ points: [point] }) =>
      choose(point.curveNumber ? peak : Math.min(point.pointIndex, steps.length - 1)),
    );
  }

  const text = `${bytes(steps[peak].live_bytes)} in use at most, in ${bytes(allocated)} allocated, of a limit of ${bytes(limit)}`;
  const element = card(
    [chip(model.plan, device), h("span", { class: "muted" }, text)],
    chart,
    alive,
  );
  element.style.setProperty("--colour", colour(device));
  return { element, draw };
}

export function memory(root, { model }) {
  const programs = model.plan.programs.filter(({ steps }) => steps.length);
  const sections = programs.map((program) => section(model, program));
  const note =
    "Memory that holds something still needed, over a step. Click the curve to see what is alive there.";
  fill(
    root,
    h("p", { class: "muted" }, note),
    sections.map(({ element }) => element),
  ).classList.add("page");
  let drawn = null;
  async function draw() {
    drawn = model.analysis;
    await Promise.all(sections.map((each) => each.draw())).catch(() => {
      drawn = null;
    });
  }
  draw();
  const observer = new ResizeObserver(() => dispatchEvent(new Event("resize")));
  observer.observe(root);
  return {
    routed: draw,
    themed: draw,
    refreshed: () => drawn !== model.analysis && draw(),
    closed() {
      observer.disconnect();
      release(root);
    },
  };
}
