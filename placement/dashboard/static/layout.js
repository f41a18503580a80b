// Asks Graphviz where boxes and edges go. It is told sizes and numbers, and never a user's name.

import { isReport, Unreachable } from "dashboard/api.js";

const POINTS_PER_INCH = 72;
// Beyond these, curved edges and exact ranking take Graphviz many seconds.
const MANY_EDGES = 160;
const HEADER = 16;

let worker = null;
let abandon = null;

function source(hierarchy, edges, sizeOf, titleWidth) {
  const statement = (node) => {
    if (!hierarchy.open.has(node)) {
      const [width, height] = sizeOf(node).map((points) => points / POINTS_PER_INCH);
      return `${node.id} [width=${width}, height=${height}]`;
    }
    const room = `<table border="0" fixedsize="true" width="${Math.ceil(titleWidth(node))}" height="${HEADER}"><tr><td></td></tr></table>`;
    return `subgraph cluster_${node.id} { margin=10; label=<${room}>; ${node.children.map(statement).join("\n")} }`;
  };
  // Gradients are ranked against their flow, which keeps each beside its layer.
  const edge = ({ from, to, backward, crossings }, index) => {
    const ends = backward ? `${to.id} -> ${from.id}` : `${from.id} -> ${to.id}`;
    return `${ends} [id=${index}${backward ? ", dir=back" : ""}${crossings.length ? ', label="0000000"' : ""}]`;
  };
  const hurry =
    edges.length > MANY_EDGES ? "nslimit=1; nslimit1=1; mclimit=0.2; splines=line;" : "";
  return `digraph { ranksep=0.4; nodesep=0.25; newrank=true; ${hurry}
    node [shape=box, fixedsize=true, label=""]; edge [arrowsize=0.7];
    ${hierarchy.root.children.map(statement).join("\n")}
    ${edges.map(edge).join("\n")} }`;
}

/** Resolves to null if a later layout takes its place. */
function run(dot) {
  if (abandon) {
    abandon();
    worker.terminate();
    worker = null;
  }
  worker ??= new Worker(import.meta.resolve("dashboard/layout-worker.js"));
  return new Promise((resolve, reject) => {
    abandon = () => resolve(null);
    // The next layout starts a new worker, since this one remembers an import that failed.
    const failed = (error) => {
      worker.terminate();
      worker = abandon = null;
      reject(error);
    };
    const unloaded = () => (isReport ? new Error("Graphviz did not start.") : new Unreachable());
    worker.onerror = () => failed(unloaded());
    worker.onmessage = ({ data }) => {
      abandon = null;
      if (data.layout) resolve(data.layout);
      else failed(data.error ? new Error(data.error) : unloaded());
    };
    worker.postMessage({ library: import.meta.resolve("library/graphviz.js"), source: dot });
  });
}

/** Rectangles by node id and routes by edge index, with y growing downwards. */
export async function layOut(hierarchy, edges, sizeOf, titleWidth) {
  const layout = await run(source(hierarchy, edges, sizeOf, titleWidth));
  if (!layout) return null;
  const numbers = (text) => text.split(",").map(Number);
  const [, , width, height] = numbers(layout.bb);
  const point = (text) => {
    const [x, y] = numbers(text).slice(-2);
    return [x, height - y];
  };
  const rectangles = new Map();
  for (const object of layout.objects ?? []) {
    if (object.pos) {
      const [x, y] = point(object.pos);
      const [w, h] = [object.width * POINTS_PER_INCH, object.height * POINTS_PER_INCH];
      rectangles.set(object.name, { x: x - w / 2, y: y - h / 2, width: w, height: h });
    } else if (object.bb) {
      const [left, low, right, high] = numbers(object.bb);
      const rectangle = { x: left, y: height - high, width: right - left, height: high - low };
      rectangles.set(object.name.replace("cluster_", ""), rectangle);
    }
  }
  const routes = new Map();
  for (const edge of (layout.edges ?? []).filter((each) => each.pos)) {
    // The first item is the arrow's tip, which is at the start if the edge was reversed.
    const [tip, ...curve] = edge.pos.split(" ").map(point);
    if (edge.pos.startsWith("s")) curve.reverse();
    const path = `M${curve[0]} C${curve.slice(1).join(" ")} L${tip}`;
    routes.set(Number(edge.id), { path, label: edge.lp && point(edge.lp) });
  }
  return { width, height, rectangles, routes };
}
