// All that is selected lives in the address, so that any link or reload comes back to it.

let shown = {};

export function route() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** The run and plan on screen. Links name them even when the address does not. */
export function setShown(run, plan) {
  shown = { run, plan };
}

/** The present address with some fields changed. A null removes one. */
export function href(changes = {}) {
  const fields = Object.entries({ ...route(), ...shown, ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(fields)}`;
}

export function go(changes) {
  location.hash = href(changes);
}

/** Changes the address and leaves no entry in the history. */
export function amend(changes) {
  location.replace(href(changes));
}

/** Names the run in an address that had none, so that Back returns to the same one. */
export function pinRun() {
  const { run, plan = null } = route();
  if (!run && shown.run) history.replaceState(history.state, "", href({ plan }));
}

// What changes too often for the address, such as a zoom, lives in the history's entry. A new entry
// starts with that of the one before.

const SAVE_MILLISECONDS = 200;
let places = history.state ?? {};
let timer = null;

function save() {
  clearTimeout(timer);
  timer = null;
  history.replaceState(places, "");
}

const keyOf = (name) => JSON.stringify([name, shown.run, shown.plan]);

/** Reads and writes one such thing, for the plan that is on screen now. */
export function memo(name) {
  const key = keyOf(name);
  return {
    get: () => places[key],
    set(value) {
      places = { ...places, [key]: value };
      timer ??= setTimeout(save, SAVE_MILLISECONDS);
    },
  };
}

addEventListener("popstate", () => {
  places = history.state ?? places;
  save();
});
for (const event of ["pointerdown", "keydown", "change", "pagehide"]) {
  addEventListener(event, () => timer && save(), true);
}
