// Two plans side by side: which is faster, why, and what they place differently.

import { ask, Unreachable } from "dashboard/api.js";
import { breakable, button, card, fill, h, message, refill, setOptions } from "dashboard/dom.js";
import {
  bytes,
  chips,
  count,
  duration,
  places,
  planName,
  reasonName,
  reasonTag,
  spread,
} from "dashboard/format.js";
import { longest, Model } from "dashboard/model.js";
import { go, href, route } from "dashboard/route.js";
import { opColumn, table } from "dashboard/table.js";

// A smaller part of the difference is no reason for it.
const LEAST_PART = 0.15;
const LEAST_WORK = 0.05;
const LISTED = 3;
const BLOCKS = 30;
const OPEN_ROWS = 50;

/** One side. Measured times are used only if both sides have them. */
function sideOf(model, name, time, isMeasured) {
  const { plan, entry, analysis } = model;
  const [times, trace] = isMeasured
    ? [model.measured, analysis.measured]
    : [model.predicted, analysis.predicted];
  const seconds = isMeasured ? entry.seconds : plan.predicted_seconds;
  // Timing slows a step, so its parts are scaled to the untimed one.
  const scale = seconds / trace.seconds;
  const busy = ({ device }) => times.shares[device].compute[0];
  const { device, steps } = plan.programs.toSorted((a, b) => busy(b) - busy(a))[0] ?? {
    device: 0,
    steps: [],
  };
  const usual = (moves) => {
    const own = (times.steps[device] ?? []).filter((_, at) => moves === (steps[at].edge !== null));
    return scale * own.reduce((sum, [median]) => sum + median, 0);
  };
  const [compute, transfer] = [usual(false), usual(true)];
  const [stalls, waiting] = ["stalled", "waiting"].map((x) => times.shares[device][x][0] * seconds);
  const rest = Math.max(seconds - compute - transfer - stalls - waiting, 0);
  const outside = time.causes.filter((cause) => cause.name !== "devices" && cause.each);
  return {
    model,
    name,
    seconds,
    quartiles: (isMeasured && entry.quartiles) || [seconds, seconds],
    parts: { compute, stalls, transfer, waiting, rest },
    outside: outside.length ? outside.reduce((sum, cause) => sum + cause.each, 0) : null,
    blocks: times.blocks,
    block: (block) => scale * (longest(times.blocks.get(block))[1]?.[0] ?? 0),
  };
}

const PARTS = {
  compute: ["Computing", "computes for"],
  stalls: ["Stalls", "is stalled for"],
  transfer: ["Transferring", "transfers for"],
  waiting: ["Waiting for other devices", "waits for other devices for"],
  rest: ["Idle before and after", "is idle, before and after its work, for"],
};

function verdict(sides, blocks, isMeasured) {
  const [fast, slow] = sides.toSorted((a, b) => a.seconds - b.seconds);
  const gain = slow.seconds - fast.seconds;
  const against = `${duration(fast.seconds)} a step against ${duration(slow.seconds)}`;
  const isClear = fast.quartiles[1] < slow.quartiles[0];
  const is = isMeasured ? "is" : "is predicted to be";
  const headline = isClear
    ? `${fast.name} ${is} ${(slow.seconds / fast.seconds).toFixed(2)}× as fast as ${slow.name}: ${against}.`
    : `Too close to call: ${fast.name} takes ${against} for ${slow.name}, and their steps vary by as much.`;
  const saved = (part) => slow.parts[part] - fast.parts[part];
  const reasons = Object.keys(isClear ? PARTS : {})
    .filter((part) => Math.abs(saved(part)) > LEAST_PART * Math.max(gain, 0.3 * fast.seconds))
    .sort((a, b) => saved(b) - saved(a))
    .map((part) => {
      const figures = `${duration(fast.parts[part])} against ${duration(slow.parts[part])}`;
      return `In ${fast.name} the busiest device ${PARTS[part][1]} ${saved(part) > 0 ? "less time" : "longer"}: ${figures}.`;
    });
  const saving = (block) => slow.block(block) - fast.block(block);
  const most = blocks.filter((block) => isClear && saving(block) > (LEAST_PART * gain) / LISTED);
  most.sort((a, b) => saving(b) - saving(a));
  const named = most.slice(0, LISTED).map((block) => `${block} (${duration(saving(block))})`);
  if (named.length) reasons.push(`It saves most in ${named.join(", ")}.`);
  if (isClear && slow.outside !== null && fast.outside - slow.outside > gain) {
    reasons.push(
      `But ${fast.name} spends ${duration(fast.outside)} outside each step, on input and Python, against ${duration(slow.outside)}.`,
    );
  }
  if (fast.model.entry.label !== slow.model.entry.label) {
    reasons.push(
      "Their fetches or their feeds' shapes differ, so a step may not be the same work.",
    );
  }
  const items = reasons.map((text) => h("li", {}, text));
  return h(
    "section",
    { class: "card" },
    h("h2", { id: "verdict" }, headline),
    h("ul", { id: "why" }, items),
  );
}

function heading(first, sides, last) {
  const cell = ({ name }) => h("th", { class: "number side" }, name);
  const cells = [h("th", {}, first), sides.map(cell), h("th", { class: "number" }, last)];
  return h("thead", {}, h("tr", {}, cells));
}

const moved = ({ model }) =>
  model.plan.transfers.reduce((sum, each) => sum + (each.kind === "tensor" ? each.bytes : 0), 0);
const peak = ({ model }) => Math.max(...model.plan.devices.map((each) => each.peak_bytes));
const FIGURES = [
  [
    "Measured step",
    ({ model }) => model.entry.seconds,
    duration,
    ({ quartiles }) => spread([0, ...quartiles]),
  ],
  ["Predicted step", ({ model }) => model.plan.predicted_seconds, duration],
  ...Object.entries(PARTS).map(([part, [title]]) => [title, ({ parts }) => parts[part], duration]),
  ["Outside the step", ({ outside }) => outside, duration],
  ["Between devices", moved, bytes],
  ["Most memory allocated", peak, bytes],
  ["Devices at work", ({ model }) => model.plan.programs.length, String],
];

function figures(sides) {
  const row = ([title, value, format, note]) => {
    const [a, b] = sides.map(value);
    const cell = (side) =>
      h("td", { class: "number stacks" }, format(value(side)), h("small", {}, note?.(side)));
    const ratio = a && b !== null ? `${(b / a).toFixed(2)}×` : "–";
    return h("tr", {}, h("td", {}, title), sides.map(cell), h("td", { class: "number" }, ratio));
  };
  const body = h("tbody", {}, FIGURES.map(row));
  return card(
    ["Figures ", h("span", { class: "muted" }, "with the step divided on its busiest device")],
    h("table", { id: "figures" }, heading("", sides, "Ratio"), body),
  );
}

function byBlock(sides, blocks) {
  const change = (block) => sides[1].block(block) - sides[0].block(block);
  const cell = (side, block) => {
    const times = Object.entries(side.blocks.get(block) ?? {});
    const most = Math.max(...times.map(([, [median]]) => median));
    const busy = times.filter(([, [median]]) => median >= LEAST_WORK * most);
    const devices = busy.map(([device]) => Number(device));
    const where = h("small", {}, chips(side.model.plan, devices));
    return h(
      "td",
      { class: "number stacks" },
      times.length ? duration(side.block(block)) : "–",
      where,
    );
  };
  const row = (block) => {
    const link = { href: href({ view: "ops", filter: block, sort: null }), "data-key": block };
    const difference = `${change(block) < 0 ? "−" : "+"}${duration(Math.abs(change(block)))}`;
    return h(
      "tr",
      {},
      h("td", { class: "name" }, block.startsWith("(") ? block : h("a", link, breakable(block))),
      sides.map((side) => cell(side, block)),
      h("td", { class: "number" }, difference),
    );
  };
  const sorted = blocks.toSorted((a, b) => Math.abs(change(b)) - Math.abs(change(a)));
  const body = h("tbody", {}, sorted.slice(0, BLOCKS).map(row));
  return card(
    [
      "By block ",
      h("span", { class: "muted" }, "with its gradients and updates, on its slowest device"),
    ],
    h("table", { id: "blocks" }, heading("Block", sides, "Difference"), body),
    blocks.length > BLOCKS && h("small", {}, `The other ${blocks.length - BLOCKS} differ less.`),
  );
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
  const text = `Of ${count(shared.length, "op")} in both plans, ${rows.length.toLocaleString("en")} ${rows.length === 1 ? "is" : "are"} placed differently`;
  const body = h("div", { class: "nested" });
  const open = rows.length <= OPEN_ROWS || Boolean(route().filter);
  const summary = h("summary", {}, text, h("span", { class: "muted" }, alone));
  fill(root, h("details", { id: "differences", open }, summary, body));
  if (!rows.length) return null;
  const columns = models.flatMap(({ plan, ops }, side) => [
    {
      title: `In ${names[side]}`,
      value: (row) => where(side, row.op),
      show: (row) => chips(plan, ops.get(row.op).devices),
      stacks: true,
    },
    {
      title: side ? "Reason there" : "Reason here",
      value: (row) => reasonName(ops.get(row.op).reason.kind),
      show: (row) =>
        h("span", { title: ops.get(row.op).reason.text }, reasonTag(ops.get(row.op).reason.kind)),
      spare: true,
    },
  ]);
  return table(body, { columns: [opColumn, ...columns], rows, noun: "op" });
}

export function compare(root, context) {
  const runMenu = h("select", { onchange: () => go({ vs: runMenu.value, vsplan: null }) });
  const planMenu = h("select", {
    onchange: () => go({ vs: runMenu.value, vsplan: planMenu.value }),
  });
  const [result, listing] = [h("div", { class: "page broad nested" }), h("div")];
  const missing = h("p", { class: "missing", role: "status" });
  const swap = button("Swap sides", () => {
    const { run, entry } = context.model;
    go({ run: runMenu.value, plan: planMenu.value, vs: run.name, vsplan: entry.id, op: null });
  });
  let [rival, rows] = [null, null];

  /** The plan that the address names, or else the likeliest. Never the one on screen. */
  function chosen() {
    const { run: own, entry: mine } = context.model;
    const { vs, vsplan } = route();
    const othersIn = (run) => run.plans.filter((x) => run.name !== own.name || x.id !== mine.id);
    const runs = context.runs.filter((each) => othersIn(each).length);
    const named = (name) => runs.find((each) => each.name === name);
    const another = runs.find((each) => each.name !== own.name);
    const run = named(vs) ?? named(rival?.run.name) ?? another ?? runs[0];
    const plans = run ? othersIn(run) : [];
    const entry = plans.find((each) => each.id === vsplan) ?? plans[0];
    const asked = context.runs.find((each) => each.name === vs);
    const lacksPlan = asked && vsplan && !asked.plans.some((each) => each.id === vsplan);
    fill(
      missing,
      vs && !asked && `There is no run named ${vs}.`,
      lacksPlan && `${vs} has no plan ${vsplan}.`,
    );
    setOptions(runMenu, runs.map((each) => [each.name, each.name]).sort(), run?.name);
    setOptions(planMenu, plans.map((each) => [each.id, planName(each, run)]).sort(), entry?.id);
    swap.disabled = !entry;
    return [run, entry];
  }

  async function show() {
    const [{ model }, [run, entry]] = [context, chosen()];
    if (!entry) {
      const advice = "Record another run, and open the folder above both.";
      rival = rows = null;
      fill(listing);
      return fill(result, message("There is no other plan to compare with", h("p", {}, advice)));
    }
    const isSame = rival?.run.name === run.name && rival.entry.id === entry.id;
    if (isSame) await rival.refresh(run, entry);
    const models = [model, isSame ? rival : await Model.load(run, entry)];
    const times = await Promise.all(models.map((each) => ask("time", each.run.name)));
    const names =
      run.name === model.run.name ? ["this plan", "the other"] : [model.run.name, run.name];
    const isMeasured = models.every((each) => each.measured && each.entry.seconds);
    const sides = models.map((each, at) => sideOf(each, names[at], times[at], isMeasured));
    const blocks = [...new Set(sides.flatMap((side) => [...side.blocks.keys()]))];
    const pair = h("div", { class: "pair" }, byBlock(sides, blocks), figures(sides));
    refill(result, verdict(sides, blocks, isMeasured), pair);
    if (isSame) rows?.routed();
    else [rival, rows] = [models[1], differences(listing, models, names)];
  }

  // One at a time, so that a slow answer cannot overwrite a later one.
  let queue = Promise.resolve();
  function update() {
    queue = queue.then(show).catch((error) => {
      if (error instanceof Unreachable) return;
      fill(result, message("This cannot be shown", h("p", {}, error.message)));
    });
    return queue;
  }

  const tools = h(
    "div",
    { class: "toolbar" },
    h("label", {}, "Compare with", runMenu),
    h("label", {}, "Its plan", planMenu),
    swap,
  );
  fill(root, tools, missing, result, listing).classList.add("page");
  update();
  return { routed: update, refreshed: update };
}
