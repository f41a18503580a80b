// Ops as a tree of name scopes, and the graph that is visible with some of them open.

// More than this in one scope are split into ranges, so that no click asks for a huge layout.
const WIDEST = 48;
const RANGES = 20;

/** A gradient op goes in the scope of its forward op, in a group named "gradients". */
function pathOf(op, ops, paths) {
  const parts = op.name.split("/");
  const marker = `${op.forward}_grad/`;
  if (op.forward === null || !op.name.includes(marker)) return parts;
  const forward = (ops.has(op.forward) && paths.get(op.forward)) || op.forward.split("/");
  const inner = op.name.slice(op.name.indexOf(marker) + marker.length).split("/");
  return [...forward.slice(0, -1), "gradients", `${forward.at(-1)}_grad`, ...inner];
}

function scopes({ plan, ops }) {
  const scope = (label) => ({ label, inside: new Map(), own: [] });
  const root = scope("");
  const paths = new Map();
  for (const op of plan.ops) {
    paths.set(op.name, pathOf(op, ops, paths));
    let here = root;
    for (const part of paths.get(op.name)) {
      if (!here.inside.has(part)) here.inside.set(part, scope(part));
      here = here.inside.get(part);
    }
    here.own.push(op);
  }
  return root;
}

function group(label, members) {
  let children = members;
  if (members.length > WIDEST) {
    const size = Math.ceil(members.length / RANGES);
    children = [];
    for (let start = 0; start < members.length; start += size) {
      const some = members.slice(start, start + size);
      const range = `${some[0].label} … ${some.at(-1).label}`;
      children.push(some.length === 1 ? some[0] : group(range, some));
    }
  }
  return { label, children, ops: members.flatMap((member) => member.ops) };
}

function nodeOf({ label, inside, own }, isRoot = false) {
  const members = [...inside.values()].map((each) => nodeOf(each));
  members.push(...own.map((op) => ({ label, op, ops: [op] })));
  if (members.length > 1 || isRoot) return group(label, members);
  return own.length ? members[0] : { ...members[0], label: `${label}/${members[0].label}` };
}

export class Hierarchy {
  constructor(model) {
    this.model = model;
    this.root = nodeOf(scopes(model), true);
    this.leaves = new Map();
    let numbered = 0;
    const adopt = (node, parent) => {
      Object.assign(node, { parent, id: `n${numbered++}` });
      if (node.op) this.leaves.set(node.op.name, node);
      for (const child of node.children ?? []) adopt(child, node);
    };
    adopt(this.root, null);
    this.open = new Set([this.root]);
    // A model that is wrapped in one scope should not open as a single box.
    const groups = this.root.children.filter((child) => child.children);
    if (groups.length === 1 && this.root.children.length <= 4) this.open.add(groups[0]);
    this.cuts = new Map(model.analysis.cuts.map(([from, to, moved]) => [`${from}:${to}`, moved]));
  }

  /** Opens the groups around an op. Returns whether any was closed. */
  reveal(name) {
    const before = this.open.size;
    for (let node = this.leaves.get(name)?.parent; node; node = node.parent) this.open.add(node);
    return this.open.size > before;
  }

  /** The boxes on screen: ops, and groups that are closed. */
  boxes(node = this.root) {
    return this.open.has(node) ? node.children.flatMap((child) => this.boxes(child)) : [node];
  }

  /** One edge for each pair of boxes and kind of flow. A tensor's bytes count once. */
  edges(boxes) {
    const boxOf = new Map(boxes.flatMap((box) => box.ops.map((op) => [op.name, box])));
    const edges = new Map();
    for (const op of this.model.plan.ops) {
      for (const input of op.inputs) {
        const [from, to] = [boxOf.get(input), boxOf.get(op.name)];
        if (!from || from === to) continue;
        const gradient = this.model.ops.get(input).forward !== null;
        const backward = gradient && op.forward !== null;
        const key = `${from.id} ${to.id} ${backward}`;
        if (!edges.has(key)) edges.set(key, { from, to, backward, gradient, cuts: new Map() });
        const edge = edges.get(key);
        edge.gradient ||= gradient;
        const moved = this.cuts.get(`${input}:${op.name}`);
        if (moved) edge.cuts.set(input, Math.max(moved, edge.cuts.get(input) ?? 0));
      }
    }
    const total = (cuts) => [...cuts.values()].reduce((sum, moved) => sum + moved, 0);
    return [...edges.values()].map((edge) => ({ ...edge, bytes: total(edge.cuts) }));
  }
}
