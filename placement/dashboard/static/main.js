// Keeps the page in step with the address and with the log.
//
// A view is a function of an element and a context. It may return `routed`, called when the
// selection changes, `refreshed`, called when the log has grown, and `closed`.

import { ask, isReport, logdir } from "dashboard/api.js";
import { compare } from "dashboard/compare.js";
import { curves } from "dashboard/curves.js";
import { showDetails } from "dashboard/details.js";
import { betweenClicks, fill, h, message, refill } from "dashboard/dom.js";
import { graph } from "dashboard/graph.js";
import { showHeader, showProblems } from "dashboard/header.js";
import { memory } from "dashboard/memory.js";
import { Model } from "dashboard/model.js";
import { overview } from "dashboard/overview.js";
import { go, href, route, setShown } from "dashboard/route.js";
import { ops, transfers } from "dashboard/tables.js";
import { timeline } from "dashboard/timeline.js";

const VIEWS = new Map(
  Object.entries({ overview, graph, timeline, ops, transfers, memory, curves, compare }),
);
const POLL_MILLISECONDS = 1000;

const [main, nav, aside] = ["main", "nav", "aside"].map((tag) => document.querySelector(tag));
const context = { runs: [], run: null, model: null };
let view = { key: null, hooks: null };
let detailed = null;
let queue = Promise.resolve();

function mount(key, build) {
  if (view.key === key) return false;
  view.hooks?.closed?.();
  const root = h("div", { class: "view" });
  fill(main, root);
  view = { key, hooks: null };
  view.hooks = build(root, context);
  return true;
}

function showMessage(title, ...children) {
  mount(title + children[0].textContent, (root) => void fill(root, message(title, children)));
  context.model = detailed = null;
  aside.hidden = true;
}

function showEmpty() {
  showMessage(
    "No runs yet",
    h("p", {}, "Nothing has been recorded under ", h("code", {}, logdir), "."),
    h("pre", {}, `with df.Session(logdir=${JSON.stringify(`${logdir}/first`)}) as sess:\n    ...`),
    h("p", {}, "A run appears here as soon as it starts."),
  );
}

function showTabs(current) {
  const tab = (name) => {
    const selected = name === current && "page";
    const link = { href: href({ view: name, filter: null }), "aria-current": selected };
    return h("a", { ...link, "data-key": name }, name[0].toUpperCase() + name.slice(1));
  };
  refill(nav, [...VIEWS.keys()].map(tab));
}

async function show() {
  await betweenClicks();
  const asked = route();
  // With no run in the address, the first one shown stays, though another may be written later.
  const wanted = asked.run ?? context.run?.name;
  const run = context.runs.find((each) => each.name === wanted) ?? context.runs[0];
  const entry = run?.plans.find((each) => each.id === asked.plan) ?? run?.plans[0];
  const name = VIEWS.has(asked.view) ? asked.view : entry || !run ? "overview" : "curves";
  const grown = run?.updated !== context.run?.updated;
  context.run = run;
  setShown(run?.name, entry?.id);
  showHeader(context.runs, run, entry);
  showTabs(name);
  const gone = run && asked.run && run.name !== asked.run;
  showProblems([
    ...(gone ? [`There is no run named ${asked.run}.`] : []),
    ...(run?.problems ?? []),
  ]);
  if (!run) return showEmpty();
  if (!entry && name !== "curves") {
    const text = "A Session with this logdir records one at its first run.";
    return showMessage("This run has no plan yet", h("p", {}, text));
  }
  if (!entry) context.model = null;
  else if (context.model?.run.name !== run.name || context.model.entry.id !== entry.id) {
    context.model = await Model.load(run, entry);
  } else if (grown) await context.model.refresh(run, entry);

  const op = name !== "curves" && name !== "overview" && context.model.ops.get(asked.op);
  const subject = JSON.stringify([name, run.name, entry?.id, entry?.timed]);
  aside.hidden = !op;
  if (op && detailed !== subject + op.name) showDetails(aside, context.model, op);
  detailed = op && subject + op.name;
  if (!mount(subject, VIEWS.get(name))) {
    await view.hooks?.routed?.();
    await betweenClicks();
    if (grown) await view.hooks?.refreshed?.();
  }
}

/** One at a time, so that a slow answer cannot overwrite a later one. */
function update() {
  queue = queue
    .then(show)
    .catch((error) => showMessage("This cannot be shown", h("p", {}, error.message)));
  return queue;
}

let listed = null;

async function poll() {
  if (!document.hidden || listed === null) {
    try {
      const runs = await ask("runs");
      const text = JSON.stringify(runs);
      if (text !== listed) {
        [context.runs, listed] = [runs, text];
        await update();
      }
    } catch {
      listed = "";
      showProblems(["The server does not answer. The page will catch up when it does."]);
    }
  }
  if (!isReport) setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("hashchange", update);
addEventListener("themechange", () => view.hooks?.refreshed?.());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && route().op && event.target.type !== "search") go({ op: null });
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
poll();
