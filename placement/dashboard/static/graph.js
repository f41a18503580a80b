// The graph, coloured by device. Only what is open is laid out.

import { button, fill, h, refill, svg } from "dashboard/dom.js";
import { arrow, box, cluster, describe, tips, titleWidth } from "dashboard/drawing.js";
import { chip } from "dashboard/format.js";
import { Hierarchy } from "dashboard/hierarchy.js";
import { layOut } from "dashboard/layout.js";
import { go, memo, route } from "dashboard/route.js";
import { search } from "dashboard/search.js";
import { Viewport } from "dashboard/viewport.js";

const LEGIBLE_SCALE = 0.7;
const hierarchies = new WeakMap();

function legend({ plan }) {
  const line = (kind, text) => h("span", {}, h("i", { class: `line ${kind}` }), text);
  const devices = plan.devices.map((_, device) => chip(plan, device));
  return h(
    "div",
    { class: "legend" },
    devices,
    line("cut", "Crosses devices"),
    h("span", {}, h("b", { class: "inside" }, "⇄ "), "Crosses inside"),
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
  const kept = memo("graph");
  const viewport = new Viewport(frame, drawing, remember);
  const status = h("span", { class: "muted", role: "status" });
  // The layout on screen, with what it was made from, and the analysis whose times it shows.
  let [layout, painted] = [null, null];
  let hasFailed = false;
  let selected;
  let own = null;

  function remember() {
    if (!layout) return;
    const { x, y, scale } = viewport;
    own = { open: [...layout.opened].map((node) => node.id), x, y, scale, selected };
    kept.set(own);
  }

  async function draw() {
    fill(status, "Laying out…");
    const boxes = hierarchy.boxes();
    const { edges, inside } = hierarchy.edges(boxes);
    const sizeOf = (node) => describe(model, node, inside.get(node)).size;
    const opened = new Set(hierarchy.open);
    hasFailed = false;
    const made = await layOut(hierarchy, edges, sizeOf, titleWidth).catch((error) => {
      hasFailed = true;
      fill(status, `The layout failed: ${error.message}`);
    });
    if (!made) return false;
    layout = { ...made, boxes, edges, inside, opened };
    fill(status);
    paint();
    return true;
  }

  function paint() {
    const { rectangles, routes, boxes, edges, inside, opened } = layout;
    const clusters = (node) =>
      node.children
        .filter((child) => opened.has(child))
        .map((child) => [cluster(child, rectangles.get(child.id), pressed), clusters(child)]);
    const about = (node) => describe(model, node, inside.get(node));
    painted = model.analysis;
    refill(
      drawing,
      clusters(hierarchy.root),
      edges.map((edge, index) => routes.has(index) && arrow(model, edge, routes.get(index))),
      boxes.map((node) => box(node, about(node), rectangles.get(node.id), pressed)),
    );
    mark();
  }

  function mark() {
    drawing.querySelector(".selected")?.classList.remove("selected");
    const id = hierarchy.leaves.get(selected)?.id;
    drawing.querySelector(`[data-key="${id}"]`)?.classList.add("selected");
  }

  /** The group stays where it was on screen, at the same zoom. */
  async function pressed(node) {
    if (node.op) return go({ op: node.op.name });
    const before = layout.rectangles.get(node.id);
    if (!hierarchy.open.delete(node)) hierarchy.open.add(node);
    if (!(await draw())) return;
    const after = layout.rectangles.get(node.id);
    const [dx, dy] = [before.x - after.x + (before.width - after.width) / 2, before.y - after.y];
    viewport.pan(dx * viewport.scale, dy * viewport.scale);
    viewport.reveal(after);
  }

  async function routed() {
    const [wanted, op] = [kept.get(), route().op];
    if (layout && op === selected && JSON.stringify(wanted) === JSON.stringify(own)) return;
    selected = op;
    const isFirst = !layout;
    if (wanted) hierarchy.setOpen(wanted.open);
    const isNew = !wanted || wanted.selected !== op;
    if (isNew) hierarchy.reveal(op);
    if (layout?.opened.symmetricDifference(hierarchy.open).size !== 0 && !(await draw())) return;
    mark();
    if (wanted) viewport.show(wanted);
    else if (isFirst) viewport.fit(layout, LEGIBLE_SCALE);
    // A drawing that does not fit begins at the box with most in it.
    const largest = !wanted && layout.boxes.toSorted((a, b) => b.ops.length - a.ops.length)[0];
    const rectangle = isNew && layout.rectangles.get((hierarchy.leaves.get(op) ?? largest)?.id);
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
  routed();
  return {
    routed: () => void routed(),
    refreshed() {
      if (hasFailed) (layout ? draw : routed)();
      else if (layout && painted !== model.analysis) paint();
    },
  };
}
