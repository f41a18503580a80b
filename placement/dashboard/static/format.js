// Numbers, devices and reasons as people read them.

import { h } from "dashboard/dom.js";

const COLOURS = 8;

function scaled(value, units) {
  let rest = value;
  for (const unit of units) {
    if (Math.abs(rest) < 999.5 || unit === units.at(-1)) {
      return `${Number(rest.toPrecision(3))} ${unit}`;
    }
    rest /= 1000;
  }
}

export const duration = (seconds) =>
  seconds === null || seconds === undefined ? "–" : scaled(seconds * 1e6, ["µs", "ms", "s"]);
export const bytes = (number) => scaled(number, ["B", "kB", "MB", "GB", "TB"]);
export const percent = (share) => `${Math.round(100 * (share || 0))}%`;
/** Where a row is listed at all, it is not nothing. */
export const portion = (share) => (share < 0.005 ? "<1%" : percent(share));
export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const typeOf = (type) => (type ? `${type.dtype}[${type.shape.join(", ")}]` : "");
export const colour = (device) =>
  device === null || device === undefined ? "var(--muted)" : `var(--device-${device % COLOURS})`;
export const place = (plan, device) =>
  device === null ? "driver" : plan.devices[device].short_name;
export const places = (plan, devices) => devices.map((device) => place(plan, device)).join(", ");

export function chip(plan, device) {
  return h("span", { class: "chip", style: `--colour: ${colour(device)}` }, place(plan, device));
}

const REASONS = {
  pinned: "Pinned",
  hint_kept: "Hint kept",
  hint_overruled: "Hint overruled",
  colocated: "Colocated",
  capability: "Needs float64",
  memory: "Memory",
  cost: "Fastest there",
  home: "Variable's home",
  strategy: "Strategy",
  follows: "Follows its readers",
  merged: "Part of another op",
  no_work: "No work",
  only_device: "Only device",
};

export const reasonName = (kind) => REASONS[kind] ?? kind;

export function reasonTag(kind) {
  return h("span", { class: kind === "hint_overruled" ? "tag warning" : "tag" }, reasonName(kind));
}

export function planName(entry, run) {
  const several = run.plans.some((other) => other.started !== entry.started);
  const when = several ? ` (${new Date(entry.started * 1000).toLocaleString()})` : "";
  return `${Number(entry.id.split(".").at(-1)) + 1}. ${entry.label}${when}`;
}

/** Few are named, and many are counted. */
export function chips(plan, devices) {
  if (devices.length <= 2) return devices.map((device) => chip(plan, device));
  return h("span", { title: places(plan, devices) }, count(devices.length, "device"));
}

export const joined = (parts, separator = ", ") => parts.filter(Boolean).join(separator);

/** The quartiles of a measured time. */
export function spread(time) {
  if (!time || time[1] === time[2]) return "";
  const [low, high] = [duration(time[1]), duration(time[2])];
  return `${low.split(" ")[1] === high.split(" ")[1] ? low.split(" ")[0] : low} to ${high}`;
}

export function rate({ flops, moved, peak }) {
  const units = ["", "k", "M", "G", "T"].map((prefix) => `${prefix}${flops ? "FLOP" : "B"}/s`);
  return `${scaled(flops ?? moved, units)} of ${scaled(peak, units)}`;
}

export function ofPeak(efficiency) {
  if (!efficiency) return "–";
  const bound = h("small", {}, efficiency.flops ? " flops" : " bytes");
  return h("span", { title: rate(efficiency) }, percent(efficiency.share), bound);
}

/** A test for lower-case text: it has every word. PyTorch's "blocks.1" finds "blocks/1". */
export function matcher(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => words.every((x) => text.includes(x) || text.includes(x.replaceAll(".", "/")));
}

export const collectiveName = (kind) => kind.replace("_", "-");

/** In a word or two, or with `whole` in full. */
export function shardingName({ sharding }, whole = false) {
  if (!sharding) return "";
  const { kind, axes, shapes, parts, microbatches } = sharding;
  const split = axes.length ? `Split on axis ${axes.join(", ")}` : "Split";
  const name = { split, partial: "Partial sums" }[kind];
  if (!name) return "Replicated";
  if (!whole) return name;
  const pieces = axes.length > 0 && ` of ${shapes.map((x) => `[${x.join(", ")}]`).join(" or ")}`;
  const batches = microbatches > 1 && `, over ${microbatches} micro-batches`;
  return joined([`${name}: ${count(parts, "part")}`, pieces, batches], "");
}
