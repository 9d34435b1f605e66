// Selection, pan and zoom. The templates write all the text, so no user's text passes through here.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const DRAG = 4; // pixels that a pointer moves before a click becomes a drag

/** One graph in a scrolling box. Panning is scrolling, and zooming resizes the picture. */
class Pane {
  constructor(element) {
    this.canvas = element.querySelector(".canvas");
    this.svg = element.querySelector("svg");
    this.size = this.svg.viewBox.baseVal;
    this.resize(clamp(this.canvas.clientWidth / this.size.width, 0.25, 1));

    const actions = { in: () => this.zoom(1.3), out: () => this.zoom(1 / 1.3), fit: () => this.frame(this.size) };
    for (const button of all("[data-zoom]", element)) button.onclick = actions[button.dataset.zoom];
    this.canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    this.canvas.onpointerdown = (event) => this.onPress(event);
    this.canvas.onclick = (event) => this.onClick(event);
  }

  resize(scale) {
    this.scale = scale;
    this.svg.style.width = `${this.size.width * scale}px`;
    this.svg.style.height = `${this.size.height * scale}px`;
  }

  get center() {
    const { left, top } = this.canvas.getBoundingClientRect();
    return { x: left + this.canvas.clientWidth / 2, y: top + this.canvas.clientHeight / 2 };
  }

  toGraph({ x, y }) {
    const { left, top } = this.svg.getBoundingClientRect();
    return { x: (x - left) / this.scale, y: (y - top) / this.scale };
  }

  /** Puts a point of the graph at a point of the screen. */
  place(point, scale, target) {
    this.resize(scale);
    const now = this.toGraph(target);
    this.canvas.scrollBy((point.x - now.x) * scale, (point.y - now.y) * scale);
  }

  zoom(factor, around = this.center) {
    this.place(this.toGraph(around), clamp(this.scale * factor, Math.min(this.scale, 0.05), 3), around);
  }

  frame({ x, y, width, height }) {
    const scale = Math.min(1, this.canvas.clientWidth / (width + 40), this.canvas.clientHeight / (height + 40));
    this.place({ x: x + width / 2, y: y + height / 2 }, scale, this.center);
  }

  reveal(boxes) {
    if (!boxes.length) return;
    const rects = boxes.map((box) => box.getBoundingClientRect());
    const least = (side) => Math.min(...rects.map((rect) => rect[side]));
    const most = (side) => Math.max(...rects.map((rect) => rect[side]));
    const from = this.toGraph({ x: least("left"), y: least("top") });
    const to = this.toGraph({ x: most("right"), y: most("bottom") });
    this.frame({ ...from, width: to.x - from.x, height: to.y - from.y });
  }

  onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return; // a trackpad's pinch arrives with ctrlKey
    event.preventDefault();
    this.zoom(Math.exp(-clamp(event.deltaY, -25, 25) / 100), event);
  }

  onPress(press) {
    this.dragged = false;
    const isOnScrollbar = press.target === this.canvas &&
      (press.offsetX >= this.canvas.clientWidth || press.offsetY >= this.canvas.clientHeight);
    if (press.pointerType === "touch" || press.button !== 0 || isOnScrollbar) return;
    const { scrollLeft, scrollTop } = this.canvas;
    window.onpointermove = (move) => {
      this.dragged ||= Math.hypot(move.x - press.x, move.y - press.y) > DRAG;
      if (this.dragged) this.canvas.scrollTo(scrollLeft + press.x - move.x, scrollTop + press.y - move.y);
    };
    window.onpointerup = window.onpointercancel = () => (window.onpointermove = null);
  }

  onClick(event) {
    if (this.dragged) return;
    const key = event.target.closest("[data-sites]")?.dataset.sites.split(" ")[0];
    if (key) select(key);
    else deselect();
  }
}

const panes = new Map(); // made when first shown, since a hidden pane has no size

function markCurrent(attribute, key) {
  for (const button of all(`nav [${attribute}]`)) {
    button.setAttribute("aria-current", button.getAttribute(attribute) === key);
  }
}

function show(id) {
  deselect();
  for (const section of all("main > section")) section.hidden = section.id !== id;
  markCurrent("data-view", id);
  for (const pane of all(`#${id} .pane`)) if (!panes.has(pane)) panes.set(pane, new Pane(pane));
}

function deselect() {
  for (const element of all(".selected, .selecting")) element.classList.remove("selected", "selecting");
  for (const details of all(".details:not([hidden])")) details.hidden = true;
  markCurrent("data-site", null);
}

function select(key) {
  const details = document.getElementById(key);
  const figure = details.closest(".figure");
  show(figure.id);
  details.hidden = false;
  figure.classList.add("selecting");
  for (const element of all(`[data-sites~="${key}"]`, figure)) element.classList.add("selected");
  for (const pane of all(".pane", figure)) panes.get(pane).reveal(all(".box.selected", pane));
  markCurrent("data-site", key);
  document.querySelector(`[data-site="${key}"]`).scrollIntoView({ block: "nearest" });
}

for (const button of all("[data-view]")) button.onclick = () => show(button.dataset.view);
for (const button of all("[data-site]")) button.onclick = () => select(button.dataset.site);
document.onkeydown = (event) => {
  if (event.key === "Escape") deselect();
};
show(document.querySelector("main").dataset.start);
