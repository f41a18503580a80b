// Two plans side by side: their figures, and the ops that they place differently.

import { card, fill, h, message, setOptions } from "dashboard/dom.js";
import {
  bytes,
  chip,
  count,
  duration,
  places,
  planName,
  reasonName,
  reasonTag,
} from "dashboard/format.js";
import { Model } from "dashboard/model.js";
import { go, route } from "dashboard/route.js";
import { opColumn, table } from "dashboard/table.js";

const moved = ({ plan }) =>
  plan.transfers.reduce((sum, each) => sum + (each.kind === "tensor" ? each.bytes : 0), 0);
const FIGURES = [
  ["Measured step", ({ entry }) => entry.seconds, duration],
  ["Predicted step", ({ plan }) => plan.predicted_seconds, duration],
  ["Between devices", moved, bytes],
  [
    "Peak memory on one device",
    ({ plan }) => Math.max(...plan.devices.map((each) => each.peak_bytes)),
    bytes,
  ],
  ["Devices at work", ({ plan }) => plan.programs.length, String],
];

function figures(models, names) {
  const row = ([title, value, format]) => {
    const [a, b] = models.map(value);
    const cells = [format(a), format(b), a && b !== null ? `${(b / a).toFixed(2)}×` : "–"];
    return h(
      "tr",
      {},
      h("td", {}, title),
      cells.map((text) => h("td", { class: "number" }, text)),
    );
  };
  const head = h(
    "tr",
    {},
    h("th"),
    [...names, "Ratio"].map((name) => h("th", { class: "number" }, name)),
  );
  return card("Figures", h("table", {}, h("thead", {}, head), h("tbody", {}, FIGURES.map(row))));
}

function differences(root, models, names) {
  const [mine, theirs] = models;
  const where = (side, name) => places(models[side].plan, models[side].ops.get(name).devices);
  const shared = mine.plan.ops.filter((op) => theirs.ops.has(op.name));
  const rows = shared
    .filter(({ name }) => where(0, name) !== where(1, name))
    .map((op) => ({ op: op.name }));
  const alone = models.map(
    ({ ops }, side) =>
      ops.size > shared.length && ` · ${ops.size - shared.length} only in ${names[side]}`,
  );
  const verdict = `Of ${count(shared.length, "op")} in both plans, ${rows.length} ${rows.length === 1 ? "is" : "are"} placed differently`;
  fill(
    root,
    figures(models, names),
    h("h2", { id: "verdict" }, verdict, h("span", { class: "muted" }, alone)),
  );
  if (!rows.length) return null;
  const columns = models.flatMap(({ plan, ops }, side) => [
    {
      title: `In ${names[side]}`,
      value: (row) => where(side, row.op),
      show: (row) => ops.get(row.op).devices.map((device) => chip(plan, device)),
    },
    {
      title: side ? "Reason there" : "Reason here",
      value: (row) => reasonName(ops.get(row.op).reason.kind),
      show: (row) =>
        h("span", { title: ops.get(row.op).reason.text }, reasonTag(ops.get(row.op).reason.kind)),
    },
  ]);
  return table(root, { columns: [opColumn, ...columns], rows, noun: "op" });
}

export function compare(root, context) {
  const runMenu = h("select", { onchange: () => go({ vs: runMenu.value, vsplan: null }) });
  const planMenu = h("select", {
    onchange: () => go({ vs: runMenu.value, vsplan: planMenu.value }),
  });
  const result = h("div", { class: "page broad nested" });
  let [shown, rows] = [null, null];

  async function routed() {
    const { model, run: own } = context;
    const candidates = context.runs.filter((each) => each.plans.length);
    const named = (name) => candidates.find((each) => each.name === name);
    const run =
      named(route().vs) ?? named(runMenu.value) ?? candidates.find((each) => each !== own) ?? own;
    const others = run.plans.filter((each) => run !== own || each.id !== model.entry.id);
    const entry = others.find((each) => each.id === route().vsplan) ?? others[0];
    setOptions(runMenu, candidates.map((each) => [each.name, each.name]).sort(), run.name);
    setOptions(planMenu, others.map((each) => [each.id, planName(each, run)]).sort(), entry?.id);
    const key = JSON.stringify([run.name, entry?.id]);
    if (shown === key) return rows?.routed();
    [shown, rows] = [key, null];
    if (!entry) {
      const advice = "Record another run, and open the folder above both.";
      return fill(result, message("There is no other plan to compare with", h("p", {}, advice)));
    }
    const rival = await Model.load(run, entry);
    const names = run === own ? ["this plan", "the other"] : [own.name, run.name];
    if (shown === key) rows = differences(result, [model, rival], names);
  }

  const tools = h(
    "div",
    { class: "toolbar" },
    h("label", {}, "Compare with", runMenu),
    h("label", {}, "Its plan", planMenu),
  );
  fill(root, tools, result).classList.add("page", "broad");
  routed().catch((error) =>
    fill(result, message("This cannot be shown", h("p", {}, error.message))),
  );
  return { routed };
}
