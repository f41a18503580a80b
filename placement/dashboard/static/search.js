// Finds ops by any words of their names and kinds.

import { fill, h } from "dashboard/dom.js";
import { count, matcher } from "dashboard/format.js";
import { go } from "dashboard/route.js";

// More are drawn as the list is scrolled or walked.
const PAGE = 100;
const STEPS = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10 };

export function search({ plan }) {
  const list = h("div", { id: "matches", role: "listbox", "aria-label": "Matches", tabindex: -1 });
  const tally = h("small", { role: "status" });
  const results = h("div", { class: "results", hidden: true }, tally, list);
  const input = h("input", {
    type: "search",
    role: "combobox",
    placeholder: "Find an op  ( / )",
    "aria-label": "Find an op",
    "aria-controls": "matches",
    "aria-expanded": "false",
  });
  let found = [];
  let active = 0;

  function setOpen(isOpen) {
    results.hidden = !isOpen;
    input.setAttribute("aria-expanded", isOpen);
  }

  function choose(index) {
    activate(index);
    setOpen(false);
    go({ op: found[index].name });
  }

  function drawUpTo(end) {
    for (let index = list.children.length; index < Math.min(end, found.length); index++) {
      const attributes = { id: `match-${index}`, role: "option", onclick: () => choose(index) };
      list.append(h("div", attributes, found[index].name));
    }
  }

  function activate(index) {
    drawUpTo(index + PAGE);
    list.children[active]?.removeAttribute("aria-selected");
    active = index;
    list.children[active]?.setAttribute("aria-selected", "true");
    list.children[active]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", `match-${active}`);
    fill(tally, found.length ? `${active + 1} of ${count(found.length, "op")}` : "No op matches");
  }

  input.oninput = () => {
    const query = input.value.trim().toLowerCase();
    const matches = matcher(query);
    found = query ? plan.ops.filter((op) => matches(`${op.name} ${op.kind}`.toLowerCase())) : [];
    // The forward pass comes first as it is, but an op's own name goes before its parts'.
    const isExact = (op) => Number(op.name.toLowerCase() === query);
    found.sort((a, b) => isExact(b) - isExact(a));
    fill(list);
    setOpen(query !== "");
    activate(0);
  };
  input.onkeydown = (event) => {
    if (event.key === "Escape" && !results.hidden) setOpen(false);
    else if (!found.length) return;
    else if (event.key === "Enter") choose(active);
    else if (event.key in STEPS) {
      setOpen(true);
      activate((((active + STEPS[event.key]) % found.length) + found.length) % found.length);
    } else return;
    event.preventDefault();
  };
  input.onfocus = input.onclick = () => setOpen(input.value.trim() !== "");
  input.onblur = () => setOpen(false);
  // The field keeps the focus, and so the list stays open, while the list is clicked.
  results.onmousedown = (event) => event.preventDefault();
  list.onscroll = () => {
    if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) {
      drawUpTo(list.children.length + PAGE);
    }
  };
  return h("div", { class: "search" }, input, results);
}
