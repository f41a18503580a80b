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
