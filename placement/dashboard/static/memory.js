// What each device holds as the step goes on.

import { plain, plot, release, resolved } from "dashboard/charts.js";
import { card, fill, h } from "dashboard/dom.js";
import { bytes, chip, colour } from "dashboard/format.js";
import { go } from "dashboard/route.js";

export function memory(root, { model }) {
  const { plan } = model;
  const charts = plan.programs.map((program) => ({
    ...program,
    element: h("div", { class: "chart" }),
  }));

  async function draw({ device, steps, element }) {
    const {
      peak_bytes: peak,
      variable_bytes: variables,
      memory_limit: limit,
    } = plan.devices[device];
    const titles = model.analysis.titles[device];
    const tint = resolved(colour(device));
    const line = {
      x: [...model.trace.steps[device].map(([start]) => start), model.trace.seconds].map(
        (time) => time * 1e3,
      ),
      y: [...steps, ...steps.slice(-1)].map((step) => step.live_bytes),
      text: [...steps.map((step, index) => plain(titles[index] ?? step.kind)), "end"],
      hovertemplate: "%{text}<br>%{y:.3s}B<extra></extra>",
      mode: "lines",
      line: { shape: "hv", color: tint },
      fill: "tozeroy",
      fillcolor: `${tint}33`,
    };
    const level = (y, text, dash, textposition) => ({
      type: "line",
      xref: "paper",
      x0: 0,
      x1: 1,
      y0: y,
      y1: y,
      line: { color: resolved("var(--muted)"), width: 1, dash },
      label: { text, textposition, yanchor: "bottom" },
    });
    // A limit far above the rest would flatten the curve.
    const near = limit <= 2 * peak;
    const shapes = [
      level(peak, "Allocated", "dash", "start"),
      variables > 0 && level(variables, "Variables", "dot", "middle"),
      near && level(limit, "Limit", "solid", "end"),
    ].filter(Boolean);
    const x = { ticksuffix: " ms", range: [0, model.trace.seconds * 1e3], exponentformat: "none" };
    await plot(element, [line], {
      x,
      y: { ticksuffix: "B", range: [0, 1.12 * (near ? limit : peak)] },
      shapes,
    });
    element.removeAllListeners?.("plotly_click");
    element.on?.("plotly_click", ({ points }) => go({ op: titles[points[0].pointIndex] }));
  }

  const section = ({ device, steps, element }) => {
    const { peak_bytes: peak, memory_limit: limit } = plan.devices[device];
    const most = steps.reduce((high, step) => Math.max(high, step.live_bytes), 0);
    const text = `${bytes(most)} in use at most, in ${bytes(peak)} allocated, of a limit of ${bytes(limit)}`;
    return card([chip(plan, device), h("span", { class: "muted" }, text)], element);
  };
  const note = `Memory that holds something still needed, over the ${model.analysis.measured ? "measured" : "predicted"} step. Click a point to select its op.`;
  fill(root, charts.map(section), h("p", { class: "muted" }, note)).classList.add("page");
  const refreshed = () => Promise.all(charts.map(draw));
  refreshed();
  const observer = new ResizeObserver(() => dispatchEvent(new Event("resize")));
  observer.observe(root);
  return {
    refreshed,
    closed() {
      observer.disconnect();
      release(root);
    },
  };
}
