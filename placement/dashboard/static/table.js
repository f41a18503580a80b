// A table that sorts and filters, and draws its rows a page at a time.
//
// A column has a `title` and a `value(row)` to sort and filter by. It may have `show(row)`, and
// the traits below. As room runs out, the `minor` ones give way, and then the `spare` ones.
// A row's `op` is the name that it selects. The address holds the filter and the order.

import { breakable, button, fill, h, refill } from "dashboard/dom.js";
import { count, matcher } from "dashboard/format.js";
import { amend, href, route } from "dashboard/route.js";

const PAGE = 200;
const CLASSES = {
  numeric: "number",
  wraps: "name",
  stacks: "stacks",
  minor: "minor",
  spare: "spare",
};
const collator = new Intl.Collator("en", { numeric: true });

const classOf = (column) =>
  Object.keys(CLASSES)
    .filter((trait) => column[trait])
    .map((trait) => CLASSES[trait])
    .join(" ");

export const opColumn = {
  title: "Op",
  value: (row) => row.op,
  show: (row) =>
    h("a", { href: href({ op: row.op }), "data-key": row.key ?? row.op }, breakable(row.op)),
  wraps: true,
};

/** `sortBy` is a column's title, after a minus if the order descends. */
export function table(root, options) {
  let { columns, rows, noun, sortBy } = options;
  let [sorted, descending, texts] = [null, false, null];
  let limit = PAGE;
  let drawnFor = null;
  const input = h("input", {
    type: "search",
    placeholder: "Filter  ( / )",
    "aria-label": "Filter",
  });
  input.value = route().filter ?? "";
  input.oninput = () => amend({ filter: input.value });
  const tally = h("span", { class: "muted", role: "status" });
  const body = h("div", { class: "card" });

  function textOf(row) {
    texts ??= new Map();
    if (!texts.has(row)) {
      const words = columns.filter((column) => !column.numeric).map((column) => column.value(row));
      texts.set(row, words.join("\n").toLowerCase());
    }
    return texts.get(row);
  }

  function compare(a, b) {
    const [x, y] = [sorted.value(a), sorted.value(b)];
    const order = sorted.numeric ? (x ?? -1) - (y ?? -1) : collator.compare(x, y);
    return descending ? -order : order;
  }

  function heading(column) {
    const sort = button(column.title, () => {
      const descends = sorted === column ? !descending : column.numeric;
      amend({ sort: `${descends ? "-" : ""}${column.title}` });
    });
    sort.dataset.key = `sort:${column.title}`;
    const order = sorted === column && (descending ? "descending" : "ascending");
    return h("th", { class: classOf(column), "aria-sort": order }, sort);
  }

  function draw() {
    const { filter = "", op, sort = sortBy ?? "" } = route();
    descending = sort.startsWith("-");
    sorted = columns.find((column) => column.title === sort.slice(Number(descending)));
    drawnFor = location.hash;
    const matches = matcher(filter);
    const kept = rows.filter((row) => matches(textOf(row)));
    if (sorted) kept.sort(compare);
    const shown = kept.filter((row, index) => index < limit || (op && row.op === op));
    const cell = (row, column) =>
      h("td", { class: classOf(column) }, (column.show ?? column.value)(row));
    const line = (row) =>
      h(
        "tr",
        { class: op && row.op === op && "selected" },
        columns.map((column) => cell(row, column)),
      );
    const more = () => {
      limit += 5 * PAGE;
      draw();
    };
    refill(
      body,
      h(
        "table",
        { class: "rows" },
        h("thead", {}, h("tr", {}, columns.map(heading))),
        h("tbody", {}, shown.map(line)),
      ),
      kept.length > shown.length &&
        button(`Show more of the other ${(kept.length - shown.length).toLocaleString("en")}`, more),
    );
    fill(tally, kept.length < rows.length && `${kept.length} of `, count(rows.length, noun));
  }

  root.append(h("div", { class: "toolbar" }, input, tally), body);
  root.classList.add("page", "broad");
  draw();
  body.querySelector(".selected")?.scrollIntoView({ block: "center" });
  return {
    update(changed) {
      ({ columns, rows, sortBy } = changed);
      texts = null;
      draw();
    },
    routed() {
      if (document.activeElement !== input) input.value = route().filter ?? "";
      if (drawnFor !== location.hash) draw();
    },
  };
}
