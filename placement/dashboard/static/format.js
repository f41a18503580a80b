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
