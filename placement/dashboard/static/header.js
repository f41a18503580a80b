// The bar at the top: the run, the plan, exports and the theme.

import { askText } from "dashboard/api.js";
import { button, fill, h, setOptions } from "dashboard/dom.js";
import { planName } from "dashboard/format.js";
import { go, route } from "dashboard/route.js";

const STATES = {
  live: "Live",
  finished: "Finished",
  quiet: "Idle or stopped",
  unfinished: "Unfinished",
};
const EXPORTS = [
  ["trace", "Step as a Chrome trace, for Perfetto", "step.trace.json"],
  ["dot", "Plan as DOT", "plan.dot"],
  ["graphml", "Plan as GraphML", "plan.graphml"],
  ["plan", "Plan as JSON", "plan.json"],
];

const element = (id) => document.getElementById(id);
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
let current = {};

export function showHeader(runs, run, entry) {
  current = { run, entry };
  const names = runs.map((each) => each.name).sort();
  setOptions(
    element("run"),
    names.map((name) => [name, name]),
    run?.name,
  );
  const plans = (run?.plans ?? []).toSorted((a, b) =>
    a.id.localeCompare(b.id, "en", { numeric: true }),
  );
  setOptions(
    element("plan"),
    plans.map((each) => [each.id, planName(each, run)]),
    entry?.id,
  );
  fill(element("state"), STATES[run?.state]).dataset.state = run?.state ?? "";
  element("export").hidden = !entry;
  document.title = run ? `${run.name} · dataflow` : "dataflow";
}

/** What is on screen may be out of date, so it must not be called live. */
export function showOffline(why) {
  fill(element("state"), "Offline").dataset.state = "offline";
  showProblems([why]);
}

export function showProblems(problems) {
  if (element("problems").textContent === problems.join("")) return;
  fill(
    element("problems"),
    problems.map((text) => h("p", {}, text)),
  );
}

async function download(question, name) {
  element("export").open = false;
  const text = await askText(question, current.run.name, current.entry.id);
  const address = URL.createObjectURL(new Blob([text]));
  h("a", { href: address, download: name }).click();
  URL.revokeObjectURL(address);
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  fill(element("theme"), theme === "dark" ? "Light theme" : "Dark theme");
  dispatchEvent(new Event("themechange"));
}

/** Reads the choice, or stores one. A browser may deny storage to a file. */
function chosenTheme(theme) {
  try {
    if (theme) localStorage.setItem("dataflow-theme", theme);
    return localStorage.getItem("dataflow-theme");
  } catch {
    return theme;
  }
}

const followSystem = () => setTheme(chosenTheme() ?? (darkSystem.matches ? "dark" : "light"));

element("run").onchange = ({ target: { value: run } }) => {
  // Choosing the run on the other side of a comparison swaps the two.
  const { vs, vsplan = null } = route();
  const swapped = { plan: vsplan, vs: current.run.name, vsplan: current.entry?.id };
  go({ run, plan: null, ...(vs === run && swapped) });
};
element("plan").onchange = (event) => go({ plan: event.target.value });
element("theme").onclick = () =>
  setTheme(chosenTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark"));
fill(
  element("export").lastElementChild,
  EXPORTS.map(([question, label, name]) =>
    button(label, () => download(question, name).catch((error) => showProblems([error.message]))),
  ),
);
addEventListener("pointerdown", ({ target }) => {
  if (!element("export").contains(target)) element("export").open = false;
});
element("export").addEventListener("focusout", ({ relatedTarget }) => {
  if (relatedTarget && !element("export").contains(relatedTarget)) element("export").open = false;
});
element("export").addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || !element("export").open) return;
  event.preventDefault();
  element("export").open = false;
  element("export").firstElementChild.focus();
});
darkSystem.onchange = followSystem;
followSystem();
