// The panel about the selected op: where it ran, what was asked, why, and at what cost.

import { breakable, fill, h } from "dashboard/dom.js";
import {
  bytes,
  chip,
  collectiveName,
  count,
  duration,
  joined,
  percent,
  place,
  rate,
  reasonTag,
  shardingName,
  spread,
  typeOf,
} from "dashboard/format.js";
import { longest } from "dashboard/model.js";
import { href, route } from "dashboard/route.js";

const EXCLUDED = {
  request: "Ruled out by a pin or hint",
  capability: "It lacks float64",
  memory: "It has no room",
};
const LISTED = 40;

function opLink(model, name) {
  return model.ops.has(name) ? h("a", { href: href({ op: name }) }, name) : name;
}

function facts(pairs) {
  const given = pairs.filter(([, value]) => value && value.length !== 0);
  return h(
    "dl",
    {},
    given.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]),
  );
}

function opList(model, title, names) {
  if (!names?.length) return null;
  const items = names.slice(0, LISTED).map((name) => h("li", {}, opLink(model, name)));
  const rest = names.length > LISTED && h("li", {}, `and ${names.length - LISTED} more`);
  return h(
    "details",
    { open: names.length <= 4 },
    h("summary", {}, `${title} (${names.length})`),
    h("ul", {}, items, rest),
  );
}

function alternatives({ plan }, op) {
  if (!op.alternatives.length) return null;
  const row = (devices, text, note) =>
    h(
      "tr",
      {},
      h(
        "td",
        {},
        devices.map((device) => chip(plan, device)),
      ),
      h("td", {}, text),
      h("td", { class: "number muted" }, note),
    );
  const other = ({ device, seconds, excluded }) => {
    if (seconds === null) return row([device], EXCLUDED[excluded] ?? excluded, "");
    const more = seconds - plan.predicted_seconds;
    return row([device], duration(seconds), `${more < 0 ? "−" : "+"}${duration(Math.abs(more))}`);
  };
  return [
    h("h3", {}, "Predicted step, with this op on"),
    h(
      "table",
      { class: "alternatives" },
      row(op.devices, duration(plan.predicted_seconds), "chosen"),
      op.alternatives.map(other),
    ),
  ];
}

function kernel(model, item, name) {
  const { device, index, step } = item;
  const [predicted, measured] = [model.predicted, model.measured].map(
    (x) => x?.steps[device][index],
  );
  const code = h("pre", { tabindex: 0 });
  const ontoggle = async () => {
    const source = await model.source(item).catch((error) => error.message);
    fill(code, source || "No source is recorded: the plan has not run, or this runs on the host.");
  };
  const [share, title] = [model.credit(item, name), model.analysis.titles[device][index]];
  const [efficiency, instruction] = [model.efficiency([item]), model.instruction(item)];
  const times = [
    measured &&
      joined(
        [`${duration(measured[0])} measured`, spread(measured) && `(${spread(measured)})`],
        " ",
      ),
    `${duration(predicted[0])} predicted`,
  ];
  const lines = [
    joined(times),
    model.bucket(step) && `It packs or sums ${model.cargo(step)}`,
    !share && ["Its time counts for ", opLink(model, title)],
    share > 0 && share < 1 && `${percent(share)} of its time counts for this op`,
    efficiency && `${percent(efficiency.share)} of peak: ${rate(efficiency)}`,
    step.precision &&
      `It multiplies in ${step.precision}, with ${instruction ?? "no matrix instruction"}`,
  ];
  return h(
    "div",
    { class: "kernel" },
    h("p", {}, chip(model.plan, device), model.microbatch(step)),
    lines.filter(Boolean).map((line) => h("p", {}, line)),
    step.ops.length > 1 && opList(model, "Ops in this kernel", step.ops),
    h("details", { ontoggle }, h("summary", {}, "Kernel source"), code),
  );
}

function transfers(model, name) {
  const { plan } = model;
  const way = ({ source, destination }) => `${place(plan, source)} → ${place(plan, destination)}`;
  const line = (each) => {
    const collective = plan.collectives?.[each.collective];
    const link = { href: href({ view: "transfers", filter: name, sort: null }) };
    const words = [
      each.messages > 1 ? `${bytes(each.bytes)} in ${each.messages} parts` : bytes(each.bytes),
      way(each),
      collective && collectiveName(collective.kind),
    ];
    return h(
      "div",
      {},
      joined(words),
      model.bucket(each) && [", in ", h("a", link, model.cargo(each))],
    );
  };
  const outside = plan.transfers.filter((each) => each.op === name && each.kind !== "tensor");
  return [...(model.crossings.get(name) ?? []), ...outside].slice(0, LISTED).map(line);
}

function time(model, name) {
  const [device, figures] = longest(model.times.ops.get(name));
  if (!figures) return null;
  const how = model.measured ? spread(figures) : "predicted";
  return `${duration(figures[0])}${how && ` (${how})`} on ${place(model.plan, device)}`;
}

/** New times, with the panel's scroll and open sections as they were. */
export function refreshDetails(aside, model, op) {
  const open = [...aside.querySelectorAll("details")].map((each) => each.open);
  const { scrollTop } = aside;
  // Whoever reads a kernel's source would lose their place in it.
  if (aside.querySelector("details[open] > pre") || aside.contains(document.activeElement)) return;
  showDetails(aside, model, op);
  aside.querySelectorAll("details").forEach((each, index) => {
    each.open = open[index];
  });
  aside.scrollTop = scrollTop;
}

export function showDetails(aside, model, op) {
  const { plan } = model;
  const file = op.source.file.split(/[/\\]/).at(-1);
  // A cast of its operand may bear its name too, but its own kernel is what a reader wants.
  const rank = (item) => Number(model.credit(item, op.name) > 0) * (item.step.flops ? 2 : 1);
  const work = (model.work.get(op.name) ?? []).toSorted((a, b) => rank(b) - rank(a));
  const elsewhere = ["graph", "timeline", "ops"]
    .filter((view) => view !== route().view)
    .map((view) =>
      h(
        "a",
        { href: href({ view, filter: null, sort: null }) },
        view === "ops" ? "In the table" : `In the ${view}`,
      ),
    );
  const focused = aside.contains(document.activeElement);
  fill(
    aside,
    h(
      "div",
      { class: "title" },
      h("h2", { tabindex: -1 }, breakable(op.name)),
      h("a", { href: href({ op: null }), "aria-label": "Close" }, "✕"),
    ),
    h("p", { class: "elsewhere" }, elsewhere),
    facts([
      ["Runs on", op.devices.length ? op.devices.map((device) => chip(plan, device)) : "No device"],
      [
        "Asked for",
        op.request ? `${op.request.device}, as a ${op.request.soft ? "hint" : "pin"}` : "Nothing",
      ],
      ["Kept with", op.colocated_with.map((name) => h("div", {}, opLink(model, name)))],
      ["Kind", op.kind],
      ["Shape", op.type && `${typeOf(op.type)}, ${bytes(op.type.bytes)}`],
      ["Sharding", shardingName(op, true)],
      ["Multiplies in", op.precision],
      ["Source", file && h("span", { title: op.source.file }, `${file}:${op.source.line}`)],
      [op.backward ? "Gradient of" : "Updates", model.purpose(op.name) && opLink(model, op.weight)],
      ["Backward of", op.forward && opLink(model, op.forward)],
      ["Time", time(model, op.name)],
      ["Transfers", transfers(model, op.name)],
    ]),
    h(
      "div",
      { class: "why" },
      reasonTag(op.reason.kind),
      h("p", { id: "reason" }, op.reason.text),
      op.reason.related && h("p", {}, "See ", opLink(model, op.reason.related)),
    ),
    alternatives(model, op),
    work.length > 0 && h("h3", {}, `Computed in ${count(work.length, "kernel")}`),
    work.slice(0, LISTED).map((item) => kernel(model, item, op.name)),
    h("h3", {}, "Neighbours"),
    opList(model, "Reads", [...new Set(op.inputs)]),
    opList(model, "Read by", model.readers.get(op.name)),
  );
  aside.scrollTop = 0;
  if (focused) aside.querySelector("h2").focus();
}
