// Pans and zooms a drawing, by pointer, wheel or keys.

const MARGIN = 24;
const KEYS = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] };

/** Calls `moved(dx, dy)` while the element is dragged. The click that ends a drag is dropped. */
export function onDrag(element, moved) {
  let last = null;
  let dragged = false;
  element.addEventListener("pointerdown", (event) => {
    [last, dragged] = [event, false];
  });
  element.addEventListener("pointermove", (event) => {
    if (!last || !(event.buttons & 1)) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    if (!dragged && Math.hypot(dx, dy) < 4) return;
    element.setPointerCapture(event.pointerId);
    [last, dragged] = [event, true];
    moved(dx, dy);
  });
  element.addEventListener("click", (event) => dragged && event.stopPropagation(), true);
}

export class Viewport {
  x = 0;
  y = 0;
  scale = 1;

  constructor(frame, drawing, moved) {
    Object.assign(this, { frame, drawing, moved });
    onDrag(frame, (dx, dy) => this.pan(dx, dy));
    frame.addEventListener("wheel", (event) => {
      event.preventDefault();
      const { left, top } = frame.getBoundingClientRect();
      this.zoom(Math.exp(-event.deltaY / 500), event.clientX - left, event.clientY - top);
    });
    frame.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key in KEYS) this.pan(...KEYS[event.key]);
      else if (event.key === "+" || event.key === "=") this.zoom(1.25);
      else if (event.key === "-") this.zoom(0.8);
      else return;
      event.preventDefault();
    });
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.drawing.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
    this.moved();
  }

  show({ x, y, scale }) {
    Object.assign(this, { x, y, scale });
    this.pan(0, 0);
  }

  zoom(factor, x = this.frame.clientWidth / 2, y = this.frame.clientHeight / 2) {
    const ratio = Math.min(Math.max(this.scale * factor, 0.03), 4) / this.scale;
    this.scale *= ratio;
    this.pan((x - this.x) * (1 - ratio), (y - this.y) * (1 - ratio));
  }

  /** Shows all of a drawing, or its top if all of it would be smaller than `least`. */
  fit({ width, height }, least = 0.03) {
    const [across, down] = [this.frame.clientWidth, this.frame.clientHeight];
    const whole = Math.min((across - 2 * MARGIN) / width, (down - 2 * MARGIN) / height, 1.15);
    this.scale = Math.max(whole, least);
    this.x = (across - width * this.scale) / 2;
    this.y = Math.max((down - height * this.scale) / 2, MARGIN);
    this.pan(0, 0);
  }

  /** Brings a rectangle to the middle, unless it is already in sight. */
  reveal({ x, y, width, height }) {
    const shift = (start, length, offset, room) => {
      const [from, size] = [offset + start * this.scale, length * this.scale];
      const isInSight = from >= 0 && from + Math.min(size, room / 2) <= room;
      return isInSight ? 0 : Math.max((room - size) / 2, MARGIN) - from;
    };
    this.pan(
      shift(x, width, this.x, this.frame.clientWidth),
      shift(y, height, this.y, this.frame.clientHeight),
    );
  }
}
