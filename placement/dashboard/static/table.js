// A table that sorts and filters, and draws its rows a page at a time.
//
// A column has a `title` and a `value(row)` to sort and filter by. It may have `show(row)`, and
// `numeric`, or `minor` if it gives way to the panel of details.
// A row's `op` is the name that it selects.

import { breakable, button, fill, h, refill } from "dashboard/dom.js";
import { count } from "dashboard/format.js";
import { amend, href, route } from "dashboard/route.js";

const PAGE = 200;
const CLASSES = { numeric: "number", wraps: "name", minor: "minor" };
const collator = new Intl.Collator("en", { numeric: true });

const classOf = (column) =>
  ["numeric", "wraps", "minor"]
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

export function table(root, { columns, rows, noun, sortBy }) {
  let [sorted, descending] = [sortBy, true];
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
  const words = columns.filter((column) => !column.numeric);
  const texts = new Map(
    rows.map((row) => [
      row,
      words
        .map((column) => column.value(row))
        .join("\n")
        .toLowerCase(),
    ]),
  );

  function compare(a, b) {
    const [x, y] = [sorted.value(a), sorted.value(b)];
    const order = sorted.numeric ? (x ?? -1) - (y ?? -1) : collator.compare(x, y);
    return descending ? -order : order;
  }

  function heading(column) {
    const sort = button(column.title, () => {
      descending = sorted === column ? !descending : Boolean(column.numeric);
      sorted = column;
      draw();
    });
    sort.dataset.key = `sort:${column.title}`;
    const order = sorted === column && (descending ? "descending" : "ascending");
    return h("th", { class: classOf(column), "aria-sort": order }, sort);
  }

  function draw() {
    const { filter = "", op } = route();
    drawnFor = location.hash;
    const terms = filter.toLowerCase().split(/\s+/);
    const kept = rows.filter((row) => terms.every((term) => texts.get(row).includes(term)));
    if (sorted) kept.sort(compare);
    const shown = kept.filter((row, index) => index < limit || row.op === op);
    const cell = (row, column) =>
      h("td", { class: classOf(column) }, (column.show ?? column.value)(row));
    const line = (row) =>
      h(
        "tr",
        { class: row.op === op && "selected" },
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
        button(`Show more of the other ${kept.length - shown.length}`, more),
    );
    fill(tally, kept.length < rows.length && `${kept.length} of `, count(rows.length, noun));
  }

  root.append(h("div", { class: "toolbar" }, input, tally), body);
  root.classList.add("page", "broad");
  draw();
  body.querySelector(".selected")?.scrollIntoView({ block: "center" });
  return {
    routed() {
      if (document.activeElement !== input) input.value = route().filter ?? "";
      if (drawnFor !== location.hash) draw();
    },
  };
}
