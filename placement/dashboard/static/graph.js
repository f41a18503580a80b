// The graph, coloured by device. Only what is open is laid out.

import { button, fill, h, refill, svg } from "dashboard/dom.js";
import { arrow, box, cluster, describe, tips, titleWidth } from "dashboard/drawing.js";
import { chip, count } from "dashboard/format.js";
import { Hierarchy } from "dashboard/hierarchy.js";
import { layOut } from "dashboard/layout.js";
import { go, href, route } from "dashboard/route.js";
import { Viewport } from "dashboard/viewport.js";

const MATCHES = 12;
const LEGIBLE_SCALE = 0.7;
// Which groups are open outlives a visit to another view.
const hierarchies = new WeakMap();

function search({ plan }) {
  const results = h("div", { class: "results" });
  const input = h("input", {
    type: "search",
    placeholder: "Find an op  ( / )",
    "aria-label": "Find an op",
  });
  input.oninput = () => {
    const words = input.value.trim().toLowerCase();
    const found = words ? plan.ops.filter((op) => op.name.toLowerCase().includes(words)) : [];
    found.sort((a, b) => a.name.length - b.name.length);
    const onclick = () => fill(results);
    const links = found
      .slice(0, MATCHES)
      .map((op) => h("a", { href: href({ op: op.name }), onclick }, op.name));
    fill(results, links, words && h("small", {}, `${count(found.length, "op")} found`));
  };
  input.onkeydown = (event) => {
    if (event.key === "Enter") results.querySelector("a")?.click();
  };
  return h("div", { class: "search" }, input, results);
}

function legend({ plan }) {
  const line = (kind, text) => h("span", {}, h("i", { class: `line ${kind}` }), text);
  const devices = plan.devices.map((_, device) => chip(plan, device));
  return h(
    "div",
    { class: "legend" },
    devices,
    line("cut", "Crosses devices"),
    line("gradient", "Gradient"),
  );
}

export function graph(root, { model }) {
  if (!hierarchies.has(model)) hierarchies.set(model, new Hierarchy(model));
  const hierarchy = hierarchies.get(model);
  const drawing = svg("g");
  const frame = svg(
    "svg",
    {
      class: "graph",
      tabindex: 0,
      "aria-label": "The graph. Arrow keys pan, plus and minus zoom.",
    },
    tips(),
    drawing,
  );
  const viewport = new Viewport(frame, drawing);
  const status = h("span", { class: "muted", role: "status" });
  let layout = null;
  let selected;

  async function draw() {
    fill(status, "Laying out…");
    const boxes = hierarchy.boxes();
    const edges = hierarchy.edges(boxes);
    const about = new Map(boxes.map((node) => [node, describe(model, node)]));
    const opened = new Set(hierarchy.open);
    const made = await layOut(hierarchy, edges, (node) => about.get(node).size, titleWidth).catch(
      (error) => void fill(status, `The layout failed: ${error.message}`),
    );
    if (!made) return false;
    layout = made;
    const clusters = (node) =>
      node.children
        .filter((child) => opened.has(child))
        .map((child) => [cluster(child, made.rectangles.get(child.id), pressed), clusters(child)]);
    refill(
      drawing,
      clusters(hierarchy.root),
      edges.map((edge, index) => made.routes.has(index) && arrow(edge, made.routes.get(index))),
      boxes.map((node) => box(node, about.get(node), made.rectangles.get(node.id), pressed)),
    );
    fill(status);
    mark();
    return true;
  }

  function mark() {
    drawing.querySelector(".selected")?.classList.remove("selected");
    const id = hierarchy.leaves.get(selected)?.id;
    drawing.querySelector(`[data-key="${id}"]`)?.classList.add("selected");
  }

  async function pressed(node) {
    if (node.op) return go({ op: node.op.name });
    if (!hierarchy.open.delete(node)) hierarchy.open.add(node);
    if (!(await draw())) return;
    viewport.fit(layout, Math.min(viewport.scale, LEGIBLE_SCALE));
    viewport.reveal(layout.rectangles.get(node.id));
  }

  async function select() {
    selected = route().op;
    if (hierarchy.reveal(selected) || !layout) {
      if (!(await draw())) return;
      viewport.fit(layout, LEGIBLE_SCALE);
    }
    mark();
    const rectangle = layout.rectangles.get(hierarchy.leaves.get(selected)?.id);
    if (rectangle) viewport.reveal(rectangle);
  }

  async function closeAll() {
    hierarchy.open = new Set([hierarchy.root]);
    if (await draw()) viewport.fit(layout, LEGIBLE_SCALE);
  }

  frame.addEventListener("focusin", ({ target }) => {
    const rectangle = layout?.rectangles.get(target.dataset.key);
    if (rectangle && target.matches(":focus-visible")) viewport.reveal(rectangle);
  });
  const tools = h(
    "div",
    { class: "toolbar" },
    search(model),
    button("−", () => viewport.zoom(0.8), "Zoom out"),
    button("+", () => viewport.zoom(1.25), "Zoom in"),
    button("Fit", () => layout && viewport.fit(layout)),
    button("Close groups", closeAll),
    status,
    legend(model),
  );
  fill(root, tools, frame).classList.add("full");
  select();
  return { routed: () => void (route().op !== selected && select()) };
}
