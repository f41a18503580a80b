// One plan with its analysis, indexed for the views.
//
// A time that was measured is [median, low, high], with the quartiles of the timed steps.

import { ask } from "dashboard/api.js";

function append(map, key, value) {
  if (!map.has(key)) map.set(key, []);
  map.get(key).push(value);
}

/** It changes whenever the analysis may have. */
const stampOf = (run, entry) => JSON.stringify([entry.last_timed, entry.runs > 0, run.state]);

/** Of times by device, the longest, as [device, time]. */
export function longest(times = {}) {
  const pairs = Object.entries(times).map(([device, time]) => [Number(device), time]);
  return pairs.reduce((a, b) => (b[1][0] > a[1][0] ? b : a), pairs[0] ?? [null, null]);
}

export class Model {
  static async load(run, entry) {
    const questions = ["plan", "analysis"].map((question) => ask(question, run.name, entry.id));
    return new Model(run, entry, ...(await Promise.all(questions)));
  }

  constructor(run, entry, plan, analysis) {
    Object.assign(this, { run, entry, plan, stamp: stampOf(run, entry) });
    this.#adopt(analysis);
    this.ops = new Map(plan.ops.map((op) => [op.name, op]));
    this.readers = new Map();
    for (const op of plan.ops) {
      for (const input of new Set(op.inputs)) append(this.readers, input, op.name);
    }
    this.crossings = Map.groupBy(analysis.crossings, (crossing) => crossing.op);
    this.microbatches = 1;
    // For each op, the kernels and host calls that compute it.
    this.work = new Map();
    for (const { device, steps } of plan.programs) {
      steps.forEach((step, index) => {
        if (step.edge !== null) return;
        this.microbatches = Math.max(this.microbatches, (step.microbatch ?? 0) + 1);
        const credited = (step.credit ?? []).map(({ op }) => op);
        const item = { device, index, step };
        for (const name of new Set([...step.ops, ...credited])) append(this.work, name, item);
      });
    }
  }

  #adopt(analysis) {
    this.analysis = analysis;
    const indexed = ({ medians }) => ({
      ...medians,
      ops: new Map(medians.ops),
      blocks: new Map(medians.blocks),
    });
    this.predicted = indexed(analysis.predicted);
    this.measured = analysis.measured && indexed(analysis.measured);
  }

  async refresh(run, entry) {
    const stamp = stampOf(run, entry);
    if (stamp !== this.stamp) this.#adopt(await ask("analysis", run.name, entry.id));
    Object.assign(this, { run, entry, stamp });
  }

  /** The measured step, or the predicted one until there is one. */
  get trace() {
    return this.analysis.measured ?? this.analysis.predicted;
  }

  /** Likewise, each figure over all the timed steps. */
  get times() {
    return this.measured ?? this.predicted;
  }

  /** The median seconds that count for these ops, by device. */
  seconds(names) {
    const totals = new Map();
    for (const name of names) {
      for (const [device, [median]] of Object.entries(this.times.ops.get(name) ?? {})) {
        totals.set(Number(device), (totals.get(Number(device)) ?? 0) + median);
      }
    }
    return totals;
  }

  /** The share of a kernel's time that counts for an op. */
  credit({ device, index, step }, name) {
    if (!step.credit) return Number(this.analysis.titles[device][index] === name);
    return step.credit.find(({ op }) => op === name)?.share ?? 0;
  }

  /** The kernels whose time counts for an op. */
  kernelsOf(name) {
    return (this.work.get(name) ?? []).filter((item) => this.credit(item, name));
  }

  instruction({ device, index }) {
    return this.analysis.instructions[device]?.[index] ?? null;
  }

  /** How near some kernels of one device come to its roofline. Null if that is not known. */
  efficiency(items) {
    const sum = (value) => items.reduce((total, item) => total + value(item), 0);
    const seconds = this.measured && sum((x) => this.measured.steps[x.device][x.index][0]);
    const device = this.plan.devices[items[0]?.device];
    if (!seconds || !device.peak_flops) return null;
    const [flops, moved] = ["flops", "bytes"].map(
      (name) => sum((x) => x.step[name] ?? 0) / seconds,
    );
    const isHalf = items.some(({ step }) => step.precision === "bfloat16");
    const peak = isHalf ? device.peak_bfloat16_flops : device.peak_flops;
    if (flops) return { share: flops / peak, flops, peak };
    return moved
      ? { share: moved / device.peak_bandwidth, moved, peak: device.peak_bandwidth }
      : null;
  }

  /** The collective that a step or a transfer works for, if that has several members. */
  bucket({ collective }) {
    const found = this.plan.collectives?.[collective];
    return found?.members.length > 1 ? found : null;
  }

  /** What a transfer carries, or a kernel packs or sums. */
  cargo(carrier, op = carrier.op) {
    const bucket = this.bucket(carrier);
    if (!bucket) return op;
    this.buckets ??= this.plan.collectives.filter(({ members }) => members.length > 1);
    return `Bucket ${this.buckets.indexOf(bucket) + 1} (${bucket.members.length} tensors)`;
  }

  /** What an op does for training, where its name may not say: PyTorch's "mm" can be anything. */
  purpose(name) {
    const op = this.ops.get(name);
    if (op?.weight && op.backward) return `gradient of ${op.weight}`;
    if (op?.weight) return `${name}/`.startsWith(`${op.weight}/`) ? null : `update of ${op.weight}`;
    return op?.backward && !name.includes("gradients/") ? "backward pass" : null;
  }

  /** "micro-batch 2 of 4", for what belongs to one of several. */
  microbatch({ microbatch = null }) {
    if (microbatch === null || this.microbatches < 2) return null;
    return `micro-batch ${microbatch + 1} of ${this.microbatches}`;
  }

  async source({ device, index }) {
    this.kernels ??= await ask("kernels", this.run.name, this.entry.id);
    return this.kernels?.sources[this.kernels.steps[device]?.[index]];
  }
}
