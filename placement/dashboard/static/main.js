// Keeps the page in step with the address and with the log.
//
// A view is a function of an element and a context. It may return `routed`, called when the
// address changes, `refreshed`, called when a log has grown or the server is back, `themed`,
// `closed`, and a promise that it is `ready`.

import { askText, isReport, logdir, Unreachable } from "dashboard/api.js";
import { compare } from "dashboard/compare.js";
import { curves } from "dashboard/curves.js";
import { refreshDetails, showDetails } from "dashboard/details.js";
import { betweenClicks, fill, h, message, refill } from "dashboard/dom.js";
import { planName } from "dashboard/format.js";
import { graph } from "dashboard/graph.js";
import { showHeader, showOffline, showProblems } from "dashboard/header.js";
import { memory } from "dashboard/memory.js";
import { Model } from "dashboard/model.js";
import { overview } from "dashboard/overview.js";
import { go, href, memo, pinRun, route, setShown } from "dashboard/route.js";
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
// The list of runs as it was last read, or null if something has failed to load since.
let listed = null;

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
    const link = { href: href({ view: name, filter: null, sort: null }), "aria-current": selected };
    return h("a", { ...link, "data-key": name }, name[0].toUpperCase() + name.slice(1));
  };
  refill(nav, [...VIEWS.keys()].map(tab));
  nav.querySelector("[aria-current]").scrollIntoView({ block: "nearest", inline: "nearest" });
}

/** A sentence for each thing in the address that is not there. */
function missing(asked, run, entry) {
  if (!run) return [];
  if (asked.run && asked.run !== run.name) {
    return [`There is no run named ${asked.run}. This is ${run.name}.`];
  }
  const instead = entry ? ` This is its plan ${planName(entry, run)}.` : "";
  return [
    asked.plan && asked.plan !== entry?.id && `${run.name} has no plan ${asked.plan}.${instead}`,
    asked.view && !VIEWS.has(asked.view) && `There is no view named ${asked.view}.`,
    asked.op &&
      context.model?.ops.has(asked.op) === false &&
      `This plan has no op named ${asked.op}.`,
  ].filter(Boolean);
}

async function show() {
  await betweenClicks();
  const [asked, seen] = [route(), listed];
  const run = context.runs.find((each) => each.name === asked.run) ?? context.runs[0];
  const entry = run?.plans.find((each) => each.id === asked.plan) ?? run?.plans[0];
  const name = VIEWS.has(asked.view) ? asked.view : entry || !run ? "overview" : "curves";
  context.run = run;
  setShown(run?.name, entry?.id);
  pinRun();
  const address = location.hash;
  showHeader(context.runs, run, entry);
  showTabs(name);
  const isLoaded = context.model?.run.name === run?.name && context.model?.entry.id === entry?.id;
  if (!isLoaded) context.model = null;
  const report = () => showProblems([...missing(asked, run, entry), ...(run?.problems ?? [])]);
  report();
  if (!run) return showEmpty();
  if (!entry && name !== "curves") {
    const text = "A Session with this logdir records one at its first run.";
    return showMessage("This run has no plan yet", h("p", {}, text));
  }
  if (context.model) await context.model.refresh(run, entry);
  else if (entry) {
    mount(`Loading ${entry.id}`, (root) => void fill(root, message("Loading…")));
    context.model = await Model.load(run, entry);
  }
  report();
  await betweenClicks();

  const op = name !== "curves" && name !== "overview" && context.model.ops.get(asked.op);
  const subject = JSON.stringify([name, run.name, entry?.id]);
  const analysis = context.model?.analysis;
  aside.hidden = !op;
  if (op && detailed?.key !== subject + op.name) showDetails(aside, context.model, op);
  else if (op && detailed.analysis !== analysis) refreshDetails(aside, context.model, op);
  detailed = op && { key: subject + op.name, analysis };
  if (mount(subject, VIEWS.get(name))) {
    const scroll = memo(`scroll ${name}`);
    await view.hooks?.ready;
    if (!op) main.scrollTop = scroll.get() ?? 0;
    view.scroll = scroll;
  } else {
    if (view.address !== address) await view.hooks?.routed?.();
    if (view.seen !== seen) await view.hooks?.refreshed?.();
  }
  Object.assign(view, { address, seen: listed && seen });
}

/** One at a time, so that a slow answer cannot overwrite a later one. */
function update() {
  queue = queue.then(show).catch((error) => {
    if (error instanceof Unreachable) return;
    showMessage("This cannot be shown", h("p", {}, error.message));
  });
  return queue;
}

async function poll() {
  if (!document.hidden || listed === null) {
    try {
      const text = await askText("runs");
      if (text !== listed) {
        [context.runs, listed] = [JSON.parse(text), text];
        await update();
      }
    } catch (error) {
      listed = null;
      showProblems([error.message]);
    }
  }
  if (!isReport) setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("unreachable", ({ detail }) => {
  listed = view.seen = null;
  showOffline(detail);
});
addEventListener("hashchange", update);
addEventListener("themechange", () => view.hooks?.themed?.());
main.addEventListener("scroll", () => view.scroll?.set(main.scrollTop));
addEventListener("keydown", (event) => {
  if (
    event.key === "Escape" &&
    !event.defaultPrevented &&
    route().op &&
    event.target.type !== "search"
  )
    go({ op: null });
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
poll();
