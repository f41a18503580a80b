// What the timeline draws: for each device and link, its bars, and the gaps between them.

import { bytes, chip, duration, joined, place, spread } from "dashboard/format.js";

/** What a send or a receive is about, and the device at its other end. */
function messageOf(model, transfers, device, step) {
  const { plan } = model;
  const all = transfers.get(step.edge) ?? [];
  const own = step.kind === "send" ? all : all.filter((each) => each.destination === device);
  if (!own.length) return { what: "the first workers to finish", whom: null };
  const ends = own.map((each) =>
    place(plan, step.kind === "send" ? each.destination : each.source),
  );
  const about = joined([bytes(own[0].bytes), model.microbatch(own[0])]);
  const what = own[0].op ? `${model.cargo(own[0])} (${about})` : "the signal to go on";
  return {
    transfer: own[0],
    what,
    whom: `${step.kind === "send" ? "to" : "from"} ${ends.join(", ")}`,
  };
}

function timeOf(span, usual) {
  const quartiles = spread(usual);
  const others = quartiles && `Its median is ${duration(usual[0])}, and half take ${quartiles}`;
  return joined([duration(span[1] - span[0]), others], ". ");
}

function deviceBars(model, transfers, device, trace) {
  const { plan, analysis } = model;
  const critical = new Set(
    trace.critical_path.filter(([on]) => on === device).map(([, step]) => step),
  );
  const steps = plan.programs.find((program) => program.device === device)?.steps ?? [];
  const bars = [];
  let free = 0;
  const gap = (end, why, op) => {
    const text = `Idle for ${duration(end - free)}\n${why}`;
    if (end > free) bars.push({ span: [free, end], isGap: true, op, ops: [], text });
  };
  steps.forEach((step, index) => {
    const [span, title] = [trace.steps[device][index], analysis.titles[device][index]];
    const moves = step.kind === "send" || step.kind === "receive";
    const { transfer, what, whom } = moves ? messageOf(model, transfers, device, step) : {};
    const carried = joined([what, whom], " ");
    const op = model.bucket(transfer ?? step) ? null : title;
    if (step.kind === "receive") gap(span[0], `It awaits ${carried}`, op);
    else gap(span[0], index ? "It is between two steps" : "The run is being fed and started");
    free = span[1];
    const label = moves ? `${step.kind} ${carried}` : model.cargo(step, title ?? step.kind);
    const lines = [
      label,
      model.purpose(op),
      !moves && model.microbatch(step),
      timeOf(span, trace.medians.steps[device][index]),
      critical.has(index) && "On the critical path",
    ];
    const ops = [...step.ops, ...(step.credit ?? []).map((each) => each.op)];
    const isBackward = model.ops.get(title)?.backward;
    const pass =
      !moves &&
      model.microbatch(step) &&
      `${isBackward ? "backward" : "forward"} ${step.microbatch + 1}`;
    bars.push({
      span,
      op,
      ops,
      label,
      moves,
      pass,
      critical: critical.has(index),
      text: joined(lines, "\n"),
    });
  });
  gap(trace.seconds, steps.length ? "Its work is done, and the run is ending" : "It has no work");
  return bars;
}

/** Each stretch of one micro-batch's forward or backward pass. */
export function passes(bars) {
  const found = [];
  let last = null;
  for (const { pass, span, isGap } of bars) {
    if (isGap && last && span[1] - span[0] > last.span[1] - last.span[0]) last = null;
    if (!pass) continue;
    if (last?.label === pass) last.span[1] = span[1];
    else {
      last = { label: pass, span: [...span] };
      found.push(last);
    }
  }
  return found;
}

function linkBars(model, transfers, trace) {
  const bar = (transfer) => {
    const { index, op } = transfer;
    const [span, bucket] = [trace.transfers[index], model.bucket(transfer)];
    const label = `${model.cargo(transfer)} (${bytes(transfer.bytes)})`;
    const lines = [label, model.microbatch(transfer), timeOf(span, trace.medians.transfers[index])];
    const ops = bucket ? bucket.members.map((member) => member.op) : [op];
    return { span, op: bucket ? null : op, ops, label, moves: true, text: joined(lines, "\n") };
  };
  return transfers.map(bar).sort((a, b) => a.span[0] - b.span[0]);
}

export function lanes(model) {
  const { plan } = model;
  const byEdge = Map.groupBy(plan.transfers, ({ edge }) => edge);
  const devices = plan.devices.map((_, device) => ({
    title: chip(plan, device),
    device,
    bars: (trace) => deviceBars(model, byEdge, device, trace),
  }));
  const carried = plan.transfers
    .map((transfer, index) => ({ ...transfer, index }))
    .filter((each) => each.op);
  const byLink = Map.groupBy(carried, ({ source, destination }) => `${source} ${destination}`);
  const links = [...byLink.values()].map((transfers) => ({
    title: [chip(plan, transfers[0].source), "→ ", chip(plan, transfers[0].destination)],
    device: transfers[0].source,
    link: true,
    bars: (trace) => linkBars(model, transfers, trace),
  }));
  return [...devices, ...links];
}
