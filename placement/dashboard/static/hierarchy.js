// Ops as a tree of name scopes, and the graph that is visible with some of them open.

// More than this in one scope are split into ranges, so that no click asks for a huge layout.
const WIDEST = 48;
const RANGES = 20;
const FIRST_BOXES = 40;
const LEAST_LAYER = 30;
const CROWD = 12;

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

/** Beside a model's layers, a crowd of single ops would hide them, so those become one group. */
function tidied(members, isRoot) {
  const small = members.filter((member) => member.ops.length < LEAST_LAYER);
  if (small.length <= CROWD || small.length === members.length) return members;
  // At the top they are inputs and activations, which belong in the picture. Series can fold.
  const keyOf = ({ label }) => (isRoot ? `${label.replace(/_\d+$/, "")}…` : "other ops");
  const folded = [...Map.groupBy(small, keyOf)].flatMap(([label, alike]) =>
    alike.length > 3 ? [group(label, alike)] : alike,
  );
  return [...members.filter((member) => member.ops.length >= LEAST_LAYER), ...folded];
}

function nodeOf({ label, inside, own }, isRoot = false) {
  const members = [...inside.values()].map((each) => nodeOf(each));
  members.push(...own.map((op) => ({ label, op, ops: [op] })));
  if (members.length > 1 || isRoot) return group(label, tidied(members, isRoot));
  return own.length ? members[0] : { ...members[0], label: `${label}/${members[0].label}` };
}

export class Hierarchy {
  constructor(model) {
    this.model = model;
    this.root = nodeOf(scopes(model), true);
    this.leaves = new Map();
    this.nodes = [];
    const adopt = (node, parent) => {
      Object.assign(node, { parent, id: `n${this.nodes.push(node) - 1}` });
      if (node.op) this.leaves.set(node.op.name, node);
      for (const child of node.children ?? []) adopt(child, node);
    };
    adopt(this.root, null);
    this.open = new Set([this.root]);
    this.#openToBlocks();
  }

  /** A model that is wrapped in scopes should open as its layers, and not as a single box. */
  #openToBlocks() {
    const blocks = [...this.model.predicted.blocks.keys()];
    const visit = (node, prefix) => {
      for (const child of node.children.filter((each) => each.children)) {
        const scope = `${prefix}${child.label}/`;
        const fits = this.boxes().length + child.children.length <= FIRST_BOXES;
        if (!fits || !blocks.some((block) => block.startsWith(scope))) continue;
        this.open.add(child);
        visit(child, scope);
      }
    };
    visit(this.root, "");
  }

  setOpen(ids) {
    const groups = ids.map((id) => this.nodes[Number(id.slice(1))]).filter((x) => x?.children);
    this.open = new Set([this.root, ...groups]);
  }

  /** Opens the groups around an op. */
  reveal(name) {
    for (let node = this.leaves.get(name)?.parent; node; node = node.parent) this.open.add(node);
  }

  /** The boxes on screen: ops, and groups that are closed. */
  boxes(node = this.root) {
    return this.open.has(node) ? node.children.flatMap((child) => this.boxes(child)) : [node];
  }

  /** One edge for each pair of boxes and kind of flow. A crossing is on one, or inside a box. */
  edges(boxes) {
    const { ops, plan, analysis } = this.model;
    const boxOf = new Map(boxes.flatMap((box) => box.ops.map((op) => [op.name, box])));
    const [edges, inside] = [new Map(), new Map()];
    const edgeOf = (tail, head) => {
      const [from, to] = [boxOf.get(tail), boxOf.get(head)];
      if (!from || !to || from === to) return null;
      const gradient = ops.get(tail).forward !== null;
      const backward = gradient && ops.get(head).forward !== null;
      const key = `${from.id} ${to.id} ${backward}`;
      if (!edges.has(key)) edges.set(key, { from, to, backward, gradient, crossings: [] });
      edges.get(key).gradient ||= gradient;
      return edges.get(key);
    };
    for (const op of plan.ops) {
      for (const input of op.inputs) edgeOf(input, op.name);
    }
    for (const crossing of analysis.crossings) {
      const [edge, box] = [edgeOf(crossing.tail, crossing.head), boxOf.get(crossing.tail)];
      if (edge) edge.crossings.push(crossing);
      else if (inside.has(box)) inside.get(box).push(crossing);
      else inside.set(box, [crossing]);
    }
    return { edges: [...edges.values()], inside };
  }
}
