// Scalar summaries and step times, beside those of another run if one is chosen.

import { ask, Unreachable } from "dashboard/api.js";
import { plot, release, resolved } from "dashboard/charts.js";
import { fill, h, setOptions } from "dashboard/dom.js";
import { amend, go, route } from "dashboard/route.js";

// Summaries' names hold no colon, so this is none of theirs.
const STEP_TIME = "Step time: milliseconds";
const COLOURS = ["var(--device-0)", "var(--device-1)"];

function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    [sum, total] = [sum * weight + value, total * weight + 1];
    return sum / total;
  });
}

/** The curve, over a band of the extremes that each of its points stands for. */
function lines(points, index, weight) {
  const tint = resolved(COLOURS[index]);
  const [x, mean, low, high] = [0, 2, 3, 4].map((field) => points.map((point) => point[field]));
  const faint = { x, mode: "lines", line: { color: `${tint}44`, width: 1 }, hoverinfo: "skip" };
  return [
    { ...faint, y: low },
    { ...faint, y: high, fill: "tonexty", fillcolor: `${tint}22` },
    {
      x,
      y: smoothed(mean, weight),
      customdata: mean,
      mode: points.length < 30 ? "lines+markers" : "lines",
      line: { color: tint, width: 2, dash: index ? "dot" : "solid" },
      hovertemplate: "step %{x}: %{customdata:.5~g}<extra></extra>",
    },
  ];
}

async function curvesOf(run, plan) {
  const { scalars, seconds } = await ask("curves", run.name);
  const found = new Map(Object.entries(scalars));
  const scale = (point) => point.map((value, field) => (field < 2 ? value : value * 1e3));
  if (seconds[plan]?.length) found.set(STEP_TIME, seconds[plan].map(scale));
  return found;
}

export function curves(root, context) {
  const filter = h("input", {
    type: "search",
    placeholder: "Filter  ( / )",
    "aria-label": "Filter",
  });
  const smoothing = h("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: 0.6 });
  const logarithmic = h("input", { type: "checkbox" });
  const other = h("select", { onchange: () => go({ vs: other.value, vsplan: null }) });
  const legend = h("div", { class: "legend" });
  const grid = h("div", { class: "charts" });
  const empty = h(
    "p",
    { class: "muted", hidden: true },
    "No scalar summary matches, or none has been recorded. Fetch a ",
    h("code", {}, "df.summary.scalar"),
    " in a Session that has a logdir, or from PyTorch call ",
    h("code", {}, 'df.summary.FileWriter(logdir).add_scalar("loss", loss, step)'),
    ".",
  );
  const missing = h("p", { class: "missing", role: "status" });
  const cards = new Map();
  let series = [];
  let loadedFor = null;

  function cardOf(tag) {
    if (!cards.has(tag)) {
      const [latest, chart] = [h("span", { class: "latest" }), h("div", { class: "chart" })];
      const element = h(
        "section",
        { class: "card" },
        h("h2", {}, h("span", {}, tag), latest),
        chart,
      );
      cards.set(tag, { element, latest, chart });
      grid.append(element);
    }
    return cards.get(tag);
  }

  async function draw() {
    const tags = new Set(series.flatMap((each) => [...each.keys()]));
    const shown = [...tags].filter((tag) => tag.toLowerCase().includes(filter.value.toLowerCase()));
    for (const [tag, { element }] of cards) element.hidden = !shown.includes(tag);
    empty.hidden = shown.some((tag) => tag !== STEP_TIME);
    for (const tag of shown) cardOf(tag);
    for (const tag of shown) {
      const { latest, chart } = cardOf(tag);
      const [step, , value] = series[0].get(tag)?.at(-1) ?? [];
      const figure = value === null ? "not finite" : Number(value?.toPrecision(4));
      fill(latest, step !== undefined && `${figure} at step ${step.toLocaleString("en")}`);
      const drawn = series.flatMap((each, index) =>
        lines(each.get(tag) ?? [], index, Number(smoothing.value)),
      );
      await plot(chart, drawn, {
        x: {},
        y: {
          type: logarithmic.checked ? "log" : "linear",
          exponentformat: tag === STEP_TIME ? "none" : "e",
        },
      });
    }
  }

  const stamp = (runs) => JSON.stringify(runs.map((run) => [run.name, run.updated]));

  async function load() {
    const others = context.runs.filter((run) => run !== context.run);
    const rival = others.find((run) => run.name === route().vs);
    const names = others.map((run) => [run.name, run.name]).sort();
    setOptions(other, [["", "no other run"], ...names], rival?.name ?? "");
    const runs = [context.run, rival].filter(Boolean);
    if (loadedFor === stamp(runs)) return;
    loadedFor = stamp(runs);
    fill(
      missing,
      route().vs &&
        !context.runs.some(({ name }) => name === route().vs) &&
        `There is no run named ${route().vs}.`,
    );
    const plans = [context.model?.entry.id, route().vsplan ?? rival?.plans[0]?.id];
    series = await Promise.all(runs.map((run, index) => curvesOf(run, plans[index])));
    const key = (run, index) =>
      h(
        "span",
        {},
        h("i", {
          class: "line",
          style: `border-top: 2px ${index ? "dotted" : "solid"} ${COLOURS[index]}`,
        }),
        run.name,
      );
    fill(legend, runs.map(key));
    await draw();
  }

  filter.value = route().filter ?? "";
  filter.oninput = () => {
    amend({ filter: filter.value });
    draw();
  };
  smoothing.oninput = logarithmic.onchange = draw;
  const labelled = (...children) => h("label", {}, children);
  const tools = h(
    "div",
    { class: "toolbar" },
    filter,
    labelled("Smoothing", smoothing),
    labelled(logarithmic, "Log scale"),
    labelled("Beside", other),
    legend,
  );
  fill(root, tools, missing, grid, empty).classList.add("page", "broad");
  const update = () =>
    load().catch((error) => {
      loadedFor = null;
      if (!(error instanceof Unreachable)) fill(missing, error.message);
    });
  update();
  return { routed: update, refreshed: update, themed: draw, closed: () => release(root) };
}
