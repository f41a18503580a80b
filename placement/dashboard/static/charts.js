// Plotly, loaded when a chart is first needed, and dressed in the page's theme.

import { isReport, Unreachable, unpacked } from "dashboard/api.js";
import { h } from "dashboard/dom.js";

let loading = null;

async function load() {
  let src = import.meta.resolve("library/plotly.js");
  if (isReport) {
    src = URL.createObjectURL(new Blob([await unpacked(src)], { type: "text/javascript" }));
  }
  await new Promise((onload, reject) => {
    const onerror = () => {
      loading = null;
      reject(isReport ? new Error("Plotly did not load.") : new Unreachable());
    };
    document.head.append(h("script", { src, onload, onerror }));
  });
  return window.Plotly;
}

/** A colour of the stylesheet, from its "var(--name)". */
export function resolved(variable) {
  return getComputedStyle(document.documentElement).getPropertyValue(variable.slice(4, -1)).trim();
}

/** Plotly reads a few tags in any text that it is given. */
export function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

export async function plot(element, lines, { x, y, shapes = [] }) {
  loading ??= load();
  const Plotly = await loading;
  if (!element.isConnected) return;
  const [grid, muted] = [resolved("var(--line)"), resolved("var(--muted)")];
  const axis = {
    gridcolor: grid,
    zerolinecolor: grid,
    automargin: true,
    ticklabelstandoff: 6,
    exponentformat: "SI",
  };
  const layout = {
    xaxis: { ...axis, ...x },
    yaxis: { ...axis, ...y },
    shapes,
    font: { color: muted, family: getComputedStyle(document.body).fontFamily, size: 12 },
    margin: { l: 8, r: 12, t: 8, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hoverdistance: -1,
    // The reader's zoom survives new points.
    uirevision: y.type ?? "linear",
  };
  const settings = { displayModeBar: false, showSendToCloud: false, responsive: true };
  await Plotly.react(element, lines, layout, settings);
}

export function release(root) {
  for (const element of root.querySelectorAll(".js-plotly-plot")) window.Plotly.purge(element);
}
