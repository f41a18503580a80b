// The panel about the selected op: where it ran, what was asked, why, and at what cost.

import { breakable, fill, h } from "dashboard/dom.js";
import { bytes, chip, count, duration, place, reasonTag, typeOf } from "dashboard/format.js";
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

function kernel(model, item) {
  const { predicted, measured } = model.analysis;
  const length = (trace) => {
    const span = trace?.steps[item.device][item.index];
    return duration(span && span[1] - span[0]);
  };
  const code = h("pre", { tabindex: 0 });
  const ontoggle = async () => {
    const source = await model.source(item).catch((error) => error.message);
    fill(code, source || "No source is recorded: the plan has not run, or this runs on the host.");
  };
  return h(
    "div",
    { class: "kernel" },
    h(
      "p",
      {},
      chip(model.plan, item.device),
      `${length(predicted)} predicted`,
      measured && `, ${length(measured)} measured`,
    ),
    item.step.ops.length > 1 && opList(model, "Ops in this kernel", item.step.ops),
    h("details", { ontoggle }, h("summary", {}, "Kernel source"), code),
  );
}

export function showDetails(aside, model, op) {
  const { plan } = model;
  const file = op.source.file.split(/[/\\]/).at(-1);
  const work = model.work.get(op.name) ?? [];
  const sent = plan.transfers.filter((transfer) => transfer.op === op.name);
  const elsewhere = ["graph", "timeline", "ops"]
    .filter((view) => view !== route().view)
    .map((view) =>
      h(
        "a",
        { href: href({ view, filter: null }) },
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
      ["Source", file && h("span", { title: op.source.file }, `${file}:${op.source.line}`)],
      ["Gradient of", op.forward && opLink(model, op.forward)],
      [
        "Transfers",
        sent.map((each) =>
          h(
            "div",
            {},
            `${bytes(each.bytes)}, ${place(plan, each.source)} → ${place(plan, each.destination)}`,
          ),
        ),
      ],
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
    work.slice(0, LISTED).map((item) => kernel(model, item)),
    h("h3", {}, "Neighbours"),
    opList(model, "Reads", [...new Set(op.inputs)]),
    opList(model, "Read by", model.readers.get(op.name)),
  );
  aside.scrollTop = 0;
  if (focused) aside.querySelector("h2").focus();
}
