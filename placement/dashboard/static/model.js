// One plan with its analysis, indexed for the views.

import { ask } from "dashboard/api.js";

function append(map, key, value) {
  if (!map.has(key)) map.set(key, []);
  map.get(key).push(value);
}

export class Model {
  static async load(run, entry) {
    const questions = ["plan", "analysis"].map((question) => ask(question, run.name, entry.id));
    return new Model(run, entry, ...(await Promise.all(questions)));
  }

  constructor(run, entry, plan, analysis) {
    Object.assign(this, { run, entry, plan, analysis });
    this.ops = new Map(plan.ops.map((op) => [op.name, op]));
    this.readers = new Map();
    for (const op of plan.ops) {
      for (const input of new Set(op.inputs)) append(this.readers, input, op.name);
    }
    // For each op, the kernels and host calls that compute it.
    this.work = new Map();
    for (const { device, steps } of plan.programs) {
      steps.forEach((step, index) => {
        if (step.edge !== null) return;
        const item = { device, index, step };
        for (const name of step.ops) append(this.work, name, item);
      });
    }
  }

  async refresh(run, entry) {
    this.analysis = await ask("analysis", run.name, entry.id);
    Object.assign(this, { run, entry });
  }

  /** The measured step, or the predicted one until there is one. */
  get trace() {
    return this.analysis.measured ?? this.analysis.predicted;
  }

  /** These ops' time, on the device where it is longest. A fused kernel counts for its main op. */
  seconds(names, trace) {
    const { titles } = this.analysis;
    const items = names.flatMap((name) =>
      (this.work.get(name) ?? []).filter(({ device, index }) => titles[device][index] === name),
    );
    if (!trace || items.length === 0) return null;
    const totals = new Map();
    for (const { device, index } of items) {
      const [start, end] = trace.steps[device][index];
      totals.set(device, (totals.get(device) ?? 0) + end - start);
    }
    return Math.max(...totals.values());
  }

  async source({ device, index }) {
    this.kernels ??= await ask("kernels", this.run.name, this.entry.id);
    return this.kernels?.sources[this.kernels.steps[device]?.[index]];
  }
}
