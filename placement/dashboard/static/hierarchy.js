// Ops as a tree of name scopes, and the graph that is visible with some of them open.

// More than this in one scope are split into ranges, so that no click asks for a huge layout.
const WIDEST = 48;
const RANGES = 20;
const FIRST_BOXES = 40;
const LEAST_LAYER = 30;
const CROWD = 12;

// A log of the first release marks a gradient only by its forward op.
const isGradient = (op) => Boolean(op.backward) || op.forward !== null;
const isUpdate = (op) => Boolean(op.weight) && op.weight !== op.name && !op.backward;
const isShared = (op) => Boolean(op?.update) && !op.weight;

/** A gradient goes in a group named "gradients" in its layer, and an update with its weight. */
function pathOf(op, ops, paths) {
  const parts = op.name.split("/");
  if (isUpdate(op) && !op.name.startsWith(`${op.weight}/`)) {
    return [...op.weight.split("/"), ...parts];
  }
  const marker = `${op.forward}_grad/`;
  if (op.forward === null || !op.name.includes(marker) || !op.name.includes("gradients")) {
    if (!op.backward || parts[0].startsWith("gradients")) return parts;
    // PyTorch's is named for its module, and then for its own operator, which may have parts.
    const operator = parts.findIndex(
      (_, at) => ops.get(parts.slice(0, at + 1).join("/"))?.backward,
    );
    return parts.toSpliced(operator, 0, "gradients");
  }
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

/** However few its ops, a module that trains a weight is a layer. */
function isLayer({ ops }) {
  const trains = ops.some((op) => op.weight === op.name) && ops.some((op) => op.backward);
  return trains || ops.filter((op) => !isUpdate(op)).length >= LEAST_LAYER;
}

/** Beside a model's layers, a crowd of single ops would hide them, so those become one group. */
function tidied(all, isRoot) {
  // Such as the arithmetic on sizes, which was done while planning.
  const idle = all.filter(({ ops }) => isRoot && ops.every((op) => !op.devices.length));
  const members =
    idle.length > 3 ? [...all.filter((x) => !idle.includes(x)), group("no work", idle)] : all;
  const small = members.filter((member) => !isLayer(member));
  if (small.length <= CROWD || small.length === members.length) return members;
  // At the top they are inputs and activations, which belong in the picture. Series can fold.
  const keyOf = ({ label }) => (isRoot ? `${label.replace(/_\d+$/, "")}…` : "other ops");
  const folded = [...Map.groupBy(small, keyOf)].flatMap(([label, alike]) =>
    alike.length > 3 ? [group(label, alike)] : alike,
  );
  return [...members.filter(isLayer), ...folded];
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
      const gradient = isGradient(ops.get(tail));
      const backward = gradient
        ? isGradient(ops.get(head)) || isUpdate(ops.get(head))
        : isShared(ops.get(tail)) && isUpdate(ops.get(head));
      const key = `${from.id} ${to.id} ${backward}`;
      if (!edges.has(key)) edges.set(key, { from, to, backward, gradient, crossings: [] });
      edges.get(key).gradient ||= gradient;
      return edges.get(key);
    };
    // A learning rate or a norm of all gradients touches every layer, which would bury the model.
    const isClutter = (a, b) => isShared(a) && !isShared(b) && !boxOf.get(b?.name)?.op;
    for (const op of plan.ops) {
      for (const input of op.inputs) {
        const tail = ops.get(input);
        if (!isClutter(tail, op) && !isClutter(op, tail)) edgeOf(input, op.name);
      }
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
