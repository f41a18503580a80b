// The shapes of the graph view.

import { svg } from "dashboard/dom.js";
import { bytes, colour, count, duration, joined, place, places } from "dashboard/format.js";
import { go } from "dashboard/route.js";

const HEIGHT = 46;
const PADDING = 12;
const LONGEST_LABEL = 34;
const LISTED = 8;
// A device with less of a box's work, beside the busiest, is not named.
const LEAST_WORK = 0.05;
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

const bytesOf = (crossings) => crossings.reduce((sum, crossing) => sum + crossing.bytes, 0);

/** A line for each of the largest. */
function listed({ plan }, crossings) {
  const line = ({ op, source, destination, bytes: moved, messages }) => {
    const parts = messages > 1 ? ` in ${messages} parts` : "";
    return `${op}: ${bytes(moved)}${parts}, ${place(plan, source)} → ${place(plan, destination)}`;
  };
  const lines = crossings
    .toSorted((a, b) => b.bytes - a.bytes)
    .slice(0, LISTED)
    .map(line);
  return joined(
    [...lines, crossings.length > LISTED && `and ${crossings.length - LISTED} more`],
    "\n",
  );
}

/** Where a box's work runs, by time. Constants go wherever they are read, so they do not count. */
function workOf(model, node) {
  const timed = model.seconds(node.ops.map((op) => op.name));
  if (timed.size) return timed;
  const own = node.ops.filter((op) => model.work.has(op.name) || op.reason.kind !== "merged");
  const devices = (own.length ? own : node.ops).flatMap((op) => op.devices);
  return new Map([...Map.groupBy(devices, Number)].map(([device, all]) => [device, all.length]));
}

/** What a box says, its size, and each device's part of its work. */
export function describe(model, node, inside = []) {
  const tally = workOf(model, node);
  const most = Math.max(...tally.values());
  const devices = [...tally.keys()].filter((x) => tally.get(x) >= LEAST_WORK * most);
  devices.sort((a, b) => a - b);
  const where = devices.length > 2 ? count(devices.length, "device") : places(model.plan, devices);
  const isTimed = node.ops.some((op) => model.times.ops.has(op.name));
  const fused = node.ops.some((op) => model.work.has(op.name)) && "fused";
  const overruled = node.ops.some((op) => op.reason.kind === "hint_overruled");
  const title = `${node.op ? "" : "+ "}${shortened(node.label)}`;
  const parts = Math.max(...new Set(node.ops.map((op) => op.sharding?.microbatches ?? 1)));
  const noted = (time) =>
    joined(
      [where || "no device", isTimed ? time : fused, parts > 1 && `${parts} micro-batches`],
      " · ",
    );
  const crossing = inside.length ? `⇄ ${bytes(bytesOf(inside))}` : "";
  // A live run's times change, and the layout must not.
  const widths = [
    textWidth(joined([title, crossing], "    "), "600 13px"),
    textWidth(noted("00.0 ms"), "11px"),
  ];
  const size = [Math.ceil(Math.max(...widths) + 2 * PADDING), HEIGHT];
  const crossings = listed(model, inside);
  return {
    title,
    note: noted(duration(most)),
    crossing,
    crossings,
    overruled,
    devices,
    tally,
    size,
  };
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
  const total = about.devices.reduce((sum, device) => sum + about.tally.get(device), 0) || 1;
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
    joined(
      [`${label}: ${about.note}${about.overruled ? ", hint overruled" : ""}`, about.crossings],
      "\n",
    ),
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
    about.crossing && svg("text", { class: "inside", x: width - PADDING, y: 18 }, about.crossing),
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

export function arrow(model, { crossings, gradient }, { path, label }) {
  const [x, y] = label ?? [];
  const isCut = crossings.length > 0;
  const onclick = () => go({ op: crossings.reduce((a, b) => (b.bytes > a.bytes ? b : a)).op });
  return svg(
    "g",
    {
      class: `edge${isCut ? " cut" : ""}${gradient ? " gradient" : ""}`,
      ...(isCut && { onclick }),
    },
    isCut && svg("title", {}, listed(model, crossings)),
    svg("path", { d: path, "marker-end": `url(#${isCut ? "cut-tip" : "tip"})` }),
    label && svg("text", { x, y: y + 4 }, bytes(bytesOf(crossings))),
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
