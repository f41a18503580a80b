// The first screen: where the ops went, why, and what slows the step.

import { card, h, refill } from "dashboard/dom.js";
import { bytes, chip, colour, count, duration, percent, reasonName } from "dashboard/format.js";
import { href } from "dashboard/route.js";

const COSTS = {
  nominal: "from nominal rates",
  calibrated: "from calibrated rates",
  measured: "from rates measured in real steps",
};
const COSTLIEST = 6;

const link = (changes, ...children) =>
  h("a", { href: href(changes), "data-key": JSON.stringify(changes) }, children);

function tile(id, label, value, note) {
  return h(
    "div",
    { class: "card tile" },
    h("h2", {}, label),
    h("strong", { id }, value),
    h("small", {}, note),
  );
}

function tiles({ plan, entry }) {
  const crossing = plan.transfers.filter((transfer) => transfer.kind === "tensor");
  const moved = crossing.reduce((sum, transfer) => sum + transfer.bytes, 0);
  const measured =
    entry.seconds === null ? "known from the second run on" : "median of recent runs";
  return h(
    "div",
    { class: "tiles" },
    tile("measured", "Measured step", duration(entry.seconds), measured),
    tile("predicted", "Predicted step", duration(plan.predicted_seconds), COSTS[plan.costs]),
    tile(
      "steps",
      "Steps",
      entry.runs.toLocaleString("en"),
      `${count(plan.ops.length, "op")}, ${plan.strategy ?? "one copy of the graph"}`,
    ),
    tile(
      "moved",
      "Between devices",
      bytes(moved),
      `each step, in ${count(crossing.length, "transfer")}`,
    ),
  );
}

function findings({ analysis }) {
  const item = ({ level, text, view, op }) =>
    h(
      "li",
      { class: level },
      link(
        { view, op, filter: null },
        h(
          "span",
          { class: "mark", role: "img", "aria-label": level },
          level === "warning" ? "!" : "i",
        ),
        h("span", {}, text),
      ),
    );
  const list = h("ul", { class: "findings" }, analysis.findings.map(item));
  return card("Findings", analysis.findings.length ? list : h("p", {}, "Nothing stands out."));
}

function shareBar(label, trace, device) {
  const share = trace?.shares[device];
  const part = (name, word) => {
    const fraction = share[name] / trace.seconds;
    const title = `${word}: ${duration(share[name])}, ${percent(fraction)}`;
    return h("span", { class: name, style: `width: ${100 * fraction}%`, title });
  };
  const parts = share && [
    part("compute", "Busy"),
    part("transfer", "Transferring"),
    part("idle", "Idle"),
  ];
  const figures = ["compute", "transfer", "idle"].map((name) =>
    h("td", { class: "number" }, share ? percent(share[name] / trace.seconds) : "–"),
  );
  return [
    h("td", { class: "muted" }, label),
    h("td", { class: "wide" }, h("div", { class: "bar" }, parts)),
    figures,
  ];
}

function deviceRows({ plan, analysis }, device, index) {
  const ops = plan.ops.filter((op) => op.devices.includes(index)).length;
  const about = [
    device.model,
    device.driver,
    device.rows !== null && `${count(device.rows, "row")} of the batch`,
  ];
  const full = `width: max(2px, ${(100 * device.peak_bytes) / device.memory_limit}%)`;
  return h(
    "tbody",
    { style: `--colour: ${colour(index)}` },
    h(
      "tr",
      {},
      h(
        "th",
        { rowspan: 2, scope: "rowgroup", title: device.name },
        chip(plan, index),
        " on ",
        device.host,
        h("small", {}, about.filter(Boolean).join(" · ")),
      ),
      h(
        "td",
        { rowspan: 2, class: "number" },
        link({ view: "ops", filter: device.short_name, op: null }, ops.toLocaleString("en")),
      ),
      shareBar("Predicted", analysis.predicted, index),
      h(
        "td",
        { rowspan: 2, class: "peak" },
        `${bytes(device.peak_bytes)} of ${bytes(device.memory_limit)}`,
        h("div", { class: "bar thin" }, h("span", { class: "compute", style: full })),
      ),
    ),
    h("tr", {}, shareBar("Measured", analysis.measured, index)),
  );
}

function devices(model) {
  const hosts = new Set(model.plan.devices.map((device) => device.host));
  const key = (name, word) => h("th", { class: "number" }, h("i", { class: `key ${name}` }), word);
  const head = h(
    "tr",
    {},
    h("th", {}, "Device"),
    h("th", { class: "number" }, "Ops"),
    h("th", { colspan: 2 }, "Share of the step"),
    key("compute", "Busy"),
    key("transfer", "Transferring"),
    key("idle", "Idle"),
    h("th", { class: "peak" }, "Peak memory"),
  );
  const rows = model.plan.devices.map((device, index) => deviceRows(model, device, index));
  return card(
    `${count(rows.length, "device")} on ${count(hosts.size, "host")}`,
    h("table", { class: "devices" }, h("thead", {}, head), rows),
  );
}

function reasons({ plan }) {
  const groups = [...Map.groupBy(plan.ops, (op) => op.reason.kind)].sort(
    (a, b) => b[1].length - a[1].length,
  );
  const row = ([kind, ops]) => {
    const used = [...new Set(ops.flatMap((op) => op.devices))].sort((a, b) => a - b);
    return h(
      "tr",
      {},
      h("td", {}, link({ view: "ops", filter: reasonName(kind), op: null }, reasonName(kind))),
      h(
        "td",
        {},
        used.map((device) => chip(plan, device)),
      ),
      h("td", { class: "number" }, count(ops.length, "op")),
    );
  };
  return card("Why ops are where they are", h("table", {}, h("tbody", {}, groups.map(row))));
}

function costliest({ plan, analysis, trace }) {
  const length = ({ device, index }, timed) =>
    timed ? timed.steps[device][index][1] - timed.steps[device][index][0] : null;
  const kernels = plan.programs
    .flatMap(({ device, steps }) => steps.map((step, index) => ({ device, index, step })))
    .filter(({ step }) => step.edge === null && step.ops.length)
    .sort((a, b) => length(b, trace) - length(a, trace));
  const row = (kernel) => {
    const op = analysis.titles[kernel.device][kernel.index];
    // A GPU's batch does the work of many variables, and bears the name of only one.
    const others = kernel.step.ops.length - 1;
    const more = others > 0 && ` and ${count(others, "other op")}`;
    return h(
      "tr",
      {},
      h("td", { class: "name" }, link({ view: "graph", op }, op), more),
      h("td", {}, chip(plan, kernel.device)),
      [analysis.predicted, analysis.measured].map((timed) =>
        h("td", { class: "number" }, duration(length(kernel, timed))),
      ),
    );
  };
  const head = h(
    "tr",
    {},
    h("th", {}, "Op"),
    h("th", {}, "Device"),
    ["Predicted", "Measured"].map((word) => h("th", { class: "number" }, word)),
  );
  return card(
    "Costliest kernels",
    h("table", {}, h("thead", {}, head), h("tbody", {}, kernels.slice(0, COSTLIEST).map(row))),
  );
}

function rivals({ plan }) {
  if (!plan.rivals?.length) return null;
  const total = ({ seconds, moving }) => (seconds ?? 0) + (moving ?? 0);
  const slowest = Math.max(...plan.rivals.map(total));
  const row = (rival) => {
    const { name, seconds, moving, refused, chosen, estimated } = rival;
    const peak = rival.peak_bytes == null ? "" : bytes(rival.peak_bytes);
    const about = estimated && !refused ? "about " : "";
    const width = `width: ${(100 * total(rival)) / slowest}%`;
    const length = h("span", { class: "compute", style: width });
    const besides = moving ? ` + ${duration(moving)} to move variables` : "";
    const colour = `--colour: ${chosen ? "var(--link)" : "var(--muted)"}`;
    return h(
      "tr",
      { style: colour },
      h("td", {}, chosen ? h("strong", {}, `${name} (chosen)`) : name),
      h("td", { class: "wide" }, refused ?? h("div", { class: "bar" }, length)),
      h("td", { class: "number" }, about + duration(seconds) + besides),
      h("td", { class: "number" }, about + peak + (rival.recomputes ? ", recomputing" : "")),
    );
  };
  return card(
    "Plans compared: predicted step, and memory on the fullest device",
    h("table", { id: "rivals" }, h("tbody", {}, plan.rivals.map(row))),
  );
}

export function overview(root, { model }) {
  root.classList.add("page");
  const refreshed = () =>
    refill(
      root,
      tiles(model),
      findings(model),
      devices(model),
      rivals(model),
      h("div", { class: "pair" }, costliest(model), reasons(model)),
    );
  refreshed();
  return { refreshed };
}
