// The first screen: where the ops went, why, and what slows the step.

import { ask } from "dashboard/api.js";
import { betweenClicks, breakable, card, h, refill } from "dashboard/dom.js";
import {
  bytes,
  chip,
  chips,
  colour,
  count,
  duration,
  joined,
  ofPeak,
  percent,
  portion,
  reasonName,
  spread,
} from "dashboard/format.js";
import { longest } from "dashboard/model.js";
import { href } from "dashboard/route.js";

const COSTS = {
  nominal: "from nominal rates",
  calibrated: "from calibrated rates",
  measured: "from rates measured in real steps",
};
const COSTLIEST = 6;
const LEAST_SECONDS = 1e-3;
const SHARES = Object.entries({ compute: "Busy", transfer: "Transferring", waiting: "Waiting" });

const link = (changes, ...children) =>
  h(
    "a",
    { href: href({ filter: null, sort: null, ...changes }), "data-key": JSON.stringify(changes) },
    children,
  );

function tile(id, label, value, note) {
  return h(
    "div",
    { class: "card tile" },
    h("h2", {}, label),
    h("strong", { id }, value),
    h("small", {}, note),
  );
}

function tiles({ plan, entry }, time) {
  const crossing = plan.transfers.filter((transfer) => transfer.kind === "tensor");
  const moved = crossing.reduce((sum, transfer) => sum + transfer.bytes, 0);
  const outside = time.causes.reduce(
    (sum, x) => sum + (x.name === "devices" ? 0 : (x.each ?? 0)),
    0,
  );
  let measured = joined(["median", entry.quartiles && spread([0, ...entry.quartiles])], "; ");
  if (entry.seconds === null) measured = "known from the second run on";
  else if (outside > entry.seconds / 2) measured = `and ${duration(outside)} more off the devices`;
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

function wholeRun({ seconds, calls, causes }) {
  if (!causes.length) return null;
  const row = ({ name, label, seconds: spent, share, each }) => {
    const length = h("span", { class: "compute", style: `width: max(2px, ${100 * share}%)` });
    return h(
      "tr",
      { style: `--colour: var(${name === "devices" ? "--link" : "--muted"})` },
      h("td", {}, label),
      h("td", { class: "wide spare" }, h("div", { class: "bar" }, length)),
      [duration(spent), portion(share), each ? duration(each) : ""].map((text) =>
        h("td", { class: "number" }, text),
      ),
    );
  };
  const head = h(
    "tr",
    {},
    h("th", {}, "Cause"),
    h("th", { class: "spare" }),
    ["Time", "Share", "A step"].map((word) => h("th", { class: "number" }, word)),
  );
  const shown = causes.filter((cause) => cause.seconds >= LEAST_SECONDS);
  const about = `${duration(seconds)}, with ${count(calls, "step")}`;
  return card(
    ["The whole run ", h("span", { class: "muted" }, about)],
    h("table", { id: "causes" }, h("thead", {}, head), h("tbody", {}, shown.map(row))),
  );
}

function findings({ plan, analysis, measured }, time) {
  const item = ({ level, text, view, op }) => {
    const mark = { class: "mark", role: "img", "aria-label": level };
    const content = [h("span", mark, level === "warning" ? "!" : "i"), h("span", {}, text)];
    const whole = view === "overview" ? h("div", {}, content) : link({ view, op }, content);
    return h("li", { class: level }, whole);
  };
  // The first note then says what the table of the plans that were compared does.
  const told = plan.rivals?.some((rival) => rival.chosen) && plan.notes?.[0];
  const all = [...time.findings, ...analysis.findings].filter(({ text }) => text !== told);
  const basis = measured ? `from ${count(measured.samples, "timed step")}` : "from the prediction";
  return card(
    ["Findings ", h("span", { class: "muted" }, basis)],
    all.length ? h("ul", { class: "findings" }, all.map(item)) : h("p", {}, "Nothing stands out."),
  );
}

function shareBar(label, times, device) {
  const share = times?.shares[device];
  const part = ([name, word]) => {
    const [median, low, high] = share[name];
    const title = `${word}: ${percent(median)}, and ${percent(low)} to ${percent(high)} in half the steps`;
    return h("span", { class: name, style: `width: ${100 * median}%`, title });
  };
  return [
    h("td", { class: "muted" }, label),
    h("td", { class: "wide spare" }, h("div", { class: "bar" }, share && SHARES.map(part))),
    SHARES.map(([name]) => h("td", { class: "number" }, share ? percent(share[name][0]) : "–")),
  ];
}

function deviceRows({ plan, predicted, measured }, device, index) {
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
        { rowspan: 2, class: "number minor" },
        link({ view: "ops", filter: device.short_name, op: null }, ops.toLocaleString("en")),
      ),
      shareBar("Predicted", predicted, index),
      h(
        "td",
        { rowspan: 2, class: "peak spare" },
        `${bytes(device.peak_bytes)} of ${bytes(device.memory_limit)}`,
        h("div", { class: "bar thin" }, h("span", { class: "compute", style: full })),
      ),
    ),
    h("tr", {}, shareBar("Measured", measured, index)),
  );
}

function devices(model) {
  const hosts = new Set(model.plan.devices.map((device) => device.host));
  const key = (name, word) => h("th", { class: "number" }, h("i", { class: `key ${name}` }), word);
  const head = h(
    "tr",
    {},
    h("th", {}, "Device"),
    h("th", { class: "number minor" }, "Ops"),
    h("th"),
    h("th", { class: "spare" }, "Share of the step"),
    SHARES.map(([name, word]) => key(name, word)),
    h("th", { class: "peak spare" }, "Memory allocated"),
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
      h("td", {}, chips(plan, used)),
      h("td", { class: "number" }, count(ops.length, "op")),
    );
  };
  return card("Why ops are where they are", h("table", {}, h("tbody", {}, groups.map(row))));
}

function costliest(model) {
  const { plan, predicted, measured, times } = model;
  const ranked = [...times.ops].map(([op, each]) => [op, ...longest(each)]);
  ranked.sort((a, b) => b[2][0] - a[2][0]);
  const row = ([op, device, time]) => {
    const kernels = model.kernelsOf(op).filter((item) => item.device === device);
    const instruction = kernels.map((item) => model.instruction(item)).find(Boolean);
    const about = [count(kernels.length, "kernel"), model.ops.get(op)?.precision, instruction];
    about.push(model.purpose(op));
    return h(
      "tr",
      {},
      h(
        "td",
        { class: "name stacks" },
        link({ view: "graph", op }, breakable(op)),
        h("small", {}, chip(plan, device), joined(about, " · ")),
      ),
      h(
        "td",
        { class: `number${measured ? " spare" : ""}` },
        duration(predicted.ops.get(op)[device][0]),
      ),
      h(
        "td",
        { class: "number stacks" },
        measured ? [duration(time[0]), h("small", {}, spread(time))] : "–",
      ),
      h("td", { class: "number" }, percent(time[0] / model.trace.seconds)),
      h("td", { class: "number spare" }, ofPeak(model.efficiency(kernels))),
    );
  };
  const cell = (word, isSpare) => h("th", { class: `number${isSpare ? " spare" : ""}` }, word);
  const cells = [
    cell("Predicted", measured),
    cell("Median"),
    cell("Of step"),
    cell("Of peak", true),
  ];
  const head = h("thead", {}, h("tr", {}, h("th", {}, "Op"), cells));
  const body = h("tbody", {}, ranked.slice(0, COSTLIEST).map(row));
  return card("Costliest ops", h("table", { id: "costliest" }, head, body));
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
    plan.rivals.some((rival) => rival.estimated && !rival.refused) &&
      h("small", {}, "“About” is a rough estimate. Only those planned in full can be chosen."),
  );
}

export function overview(root, { model }) {
  root.classList.add("page");
  let time = { causes: [], findings: [] };
  const draw = () =>
    refill(
      root,
      tiles(model, time),
      h("div", { class: "pair" }, wholeRun(time), findings(model, time)),
      devices(model),
      rivals(model),
      h("div", { class: "pair uneven" }, costliest(model), reasons(model)),
    );
  async function refreshed() {
    time = await ask("time", model.run.name).catch(() => time);
    await betweenClicks();
    draw();
  }
  return { ready: refreshed(), refreshed };
}
