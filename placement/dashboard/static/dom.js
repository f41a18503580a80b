// Builds elements. A string child becomes a text node, so no name is ever read as markup.

const LONGEST_CLICK_MILLISECONDS = 1000;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value);
    }
  }
  return fill(element, children);
}

/** Replaces the children. They may nest in arrays, and null and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) element.append(child);
  }
  return element;
}

export function h(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces the children, and gives the focus back to whichever has the same `data-key`. */
export function refill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(element, children);
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

let pressed = Promise.resolve();
addEventListener("pointerdown", () => {
  pressed = new Promise((resolve) => {
    addEventListener("pointerup", () => setTimeout(resolve), { once: true });
    // A native menu keeps the release to itself.
    setTimeout(resolve, LONGEST_CLICK_MILLISECONDS);
  });
});

/** Resolves once no click is under way. Replacing a link in the middle of one would lose it. */
export const betweenClicks = () => pressed;

export function button(label, onclick, description) {
  return h(
    "button",
    { type: "button", onclick, "aria-label": description, title: description },
    label,
  );
}

/** A name that wraps at its slashes. */
export const breakable = (name) => name.split(/(?<=\/)/).map((part) => [part, h("wbr")]);

export function card(title, ...children) {
  return h("section", { class: "card" }, h("h2", {}, title), children);
}

export function message(title, ...children) {
  return h("div", { class: "message" }, h("h2", {}, title), children);
}

/** Sets a menu's [value, label] pairs. An unchanged menu is left alone, since it may be open. */
export function setOptions(select, options, value) {
  const signature = JSON.stringify(options);
  if (select.dataset.options !== signature) {
    select.dataset.options = signature;
    fill(
      select,
      options.map(([id, label]) => h("option", { value: id }, label)),
    );
  }
  if (select.value !== value) select.value = value;
  select.disabled = options.length === 0;
  return select;
}
