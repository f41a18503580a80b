// The shapes of the graph view.

import { svg } from "dashboard/dom.js";
import { bytes, colour, count, duration, places } from "dashboard/format.js";

const HEIGHT = 46;
const PADDING = 12;
const LONGEST_LABEL = 34;
const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, font) {
  ruler.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(text).width;
}

function shortened(label) {
  const letters = [...label];
  if (letters.length <= LONGEST_LABEL) return label;
  return `${letters.slice(0, 14).join("")}…${letters.slice(15 - LONGEST_LABEL).join("")}`;
}

export const titleWidth = (node) => textWidth(`− ${shortened(node.label)}`, "600 13px");

/** What a box says, its size, and how many of its ops each device has. */
export function describe(model, node) {
  const tally = new Map();
  for (const op of node.ops) {
    for (const device of op.devices) tally.set(device, (tally.get(device) ?? 0) + 1);
  }
  const devices = [...tally.keys()].sort((a, b) => a - b);
  const seconds = model.seconds(
    node.ops.map((op) => op.name),
    model.trace,
  );
  const where = devices.length > 2 ? count(devices.length, "device") : places(model.plan, devices);
  const fused = node.ops.some((op) => model.work.has(op.name)) && "fused";
  const overruled = node.ops.some((op) => op.reason.kind === "hint_overruled");
  const title = `${node.op ? "" : "+ "}${shortened(node.label)}`;
  const note = [where || "no device", seconds === null ? fused : duration(seconds)]
    .filter(Boolean)
    .join(" · ");
  const width = Math.max(textWidth(title, "600 13px"), textWidth(note, "11px")) + 2 * PADDING;
  return { title, note, overruled, devices, tally, size: [Math.ceil(width), HEIGHT] };
}

function pressable(node, label, pressed, attributes, ...children) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    pressed(node);
  };
  const access = { tabindex: 0, role: "button", "aria-label": label, "data-key": node.id };
  return svg(
    "g",
    { ...access, ...attributes, onclick: () => pressed(node), onkeydown },
    svg("title", {}, label),
    children,
  );
}

export function box(node, about, { x, y, width, height }, pressed) {
  const total = [...about.tally.values()].reduce((sum, ops) => sum + ops, 0);
  let left = 0;
  const stripes = about.devices.map((device) => {
    const share = (width * about.tally.get(device)) / total;
    left += share;
    return svg("rect", {
      x: left - share,
      y: height - 5,
      width: share,
      height: 5,
      style: `fill: ${colour(device)}`,
    });
  });
  const label = node.op ? node.op.name : `${node.label}, ${count(node.ops.length, "op")}`;
  const attributes = {
    class: node.op ? "box op" : "box group",
    transform: `translate(${x} ${y})`,
    style: `--colour: ${colour(about.devices.length === 1 ? about.devices[0] : null)}`,
    "aria-expanded": node.op ? null : "false",
  };
  return pressable(
    node,
    `${label}: ${about.note}${about.overruled ? ", hint overruled" : ""}`,
    pressed,
    attributes,
    !node.op && svg("rect", { class: "behind", x: 4, y: 4, width, height: height - 8, rx: 6 }),
    svg("rect", { class: "face", width, height, rx: 6 }),
    svg(
      "g",
      { style: `clip-path: path('M0 0H${width}V${height - 6}q0 6 -6 6H6q-6 0 -6 -6z') view-box` },
      stripes,
    ),
    svg("text", { class: "label", x: PADDING, y: 18 }, about.title),
    svg("text", { class: "note", x: PADDING, y: 33 }, about.note),
    about.overruled && [
      svg("circle", { class: "alert", cx: width, cy: 0, r: 8 }),
      svg("text", { class: "alert", x: width, y: 4 }, "!"),
    ],
  );
}

export function cluster(node, { x, y, width, height }, pressed) {
  return svg(
    "g",
    { class: "cluster", transform: `translate(${x} ${y})` },
    svg("rect", { class: "face", width, height, rx: 10 }),
    pressable(
      node,
      `Close ${node.label}`,
      pressed,
      { "aria-expanded": "true" },
      svg("rect", { class: "grip", width, height: 26, rx: 10 }),
      svg("text", { class: "label", x: 10, y: 18 }, `− ${shortened(node.label)}`),
    ),
  );
}

export function arrow(edge, { path, label }) {
  const [x, y] = label ?? [];
  return svg(
    "g",
    { class: `edge${edge.bytes ? " cut" : ""}${edge.gradient ? " gradient" : ""}` },
    svg("path", { d: path, "marker-end": `url(#${edge.bytes ? "cut-tip" : "tip"})` }),
    label &&
      svg(
        "text",
        { x, y: y + 4 },
        svg("title", {}, [...edge.cuts.keys()].join("\n")),
        bytes(edge.bytes),
      ),
  );
}

export function tips() {
  const shape = { viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 8, markerHeight: 8 };
  const tip = (id) =>
    svg(
      "marker",
      { id, ...shape, markerUnits: "userSpaceOnUse", orient: "auto" },
      svg("path", { d: "M0 0 8 4 0 8z" }),
    );
  return svg("defs", {}, tip("tip"), tip("cut-tip"));
}
