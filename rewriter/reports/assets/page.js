// Selection, pan and zoom. What is selected lives in the address. Text reaches the page only through `textContent`.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const DRAG = 4; // pixels that a pointer moves before a click becomes a drag
const GAP = 8; // pixels between a picked box and the edge of its pane

function drag(onMove) {
  window.onpointermove = onMove;
  window.onpointerup = window.onpointercancel = () => (window.onpointermove = null);
}

/** One graph in a scrolling box. Panning is scrolling, and zooming resizes the picture. */
class Pane {
  constructor(element) {
    this.element = element;
    this.side = element.dataset.side;
    this.canvas = element.querySelector(".canvas");
    this.svg = element.querySelector("svg");
    this.size = this.svg.viewBox.baseVal;
    this.resize(clamp(this.canvas.clientWidth / this.size.width, 0.25, 1));

    this.actions = { in: () => this.zoom(1.3), out: () => this.zoom(1 / 1.3), fit: () => this.frame(this.size) };
    for (const button of all("[data-zoom]", element)) button.onclick = this.actions[button.dataset.zoom];
    element.querySelector("button[data-wide]").onclick = () => widen(document.body.dataset.wide ? "" : this.side);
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

  /** Scrolls as little as it must, after the details have taken a part of the pane. */
  keepInSight() {
    const box = this.svg.querySelector(".picked") ?? this.svg.querySelector(".box.selected");
    if (!box) return;
    const { top, bottom } = box.getBoundingClientRect();
    const edge = this.canvas.getBoundingClientRect().top;
    this.canvas.scrollBy(0, Math.min(Math.max(bottom + GAP - edge - this.canvas.clientHeight, 0), top - edge));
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
    drag((move) => {
      this.dragged ||= Math.hypot(move.x - press.x, move.y - press.y) > DRAG;
      if (this.dragged) this.canvas.scrollTo(scrollLeft + press.x - move.x, scrollTop + press.y - move.y);
    });
  }

  onClick(event) {
    if (this.dragged || event.detail > 1) return; // the first click of two may have moved what was under the pointer
    const box = event.target.closest(".box");
    const site = event.target.closest("[data-sites]")?.dataset.sites.split(" ")[0];
    go({ view: state().view, site, [this.side]: box?.dataset.node }, this);
  }

  box(name) {
    return all(".box", this.svg).find((box) => box.dataset.node === name);
  }

  /** Lights a node's inputs and users, and lists them as links. */
  pick(name) {
    const [box, list] = [this.box(name), this.element.querySelector(".neighbours")];
    list.hidden = !box;
    if (!box) return;
    box.classList.add("picked");
    const inputs = box.dataset.inputs.split(" ").map((input) => this.box(input)).filter(Boolean);
    const users = all(".box", this.svg).filter((other) => other.dataset.inputs.split(" ").includes(name));
    list.replaceChildren();
    for (const [kind, end, label, boxes] of [["feeds", "to", "From", inputs], ["uses", "from", "To", users]]) {
      const edges = all(".edge", this.svg).filter((edge) => edge.dataset[end] === name);
      for (const element of [...edges, ...boxes]) element.classList.add(kind);
      if (boxes.length) list.append(` ${label}:`, ...boxes.map((other) => this.link(other, kind)));
    }
  }

  link(box, className) {
    const href = address({ view: state().view, site: box.dataset.sites?.split(" ")[0], [this.side]: box.dataset.node });
    return Object.assign(document.createElement("a"), { href, className, textContent: box.querySelector(".name").textContent });
  }
}

const panes = new Map(); // made when first shown, since a hidden pane has no size
const visiblePanes = () => all(".pane").filter((pane) => pane.offsetParent).map((pane) => panes.get(pane));
const address = (next) => `#${new URLSearchParams(Object.entries(next).filter(([, value]) => value))}`;
const parse = (hash) => Object.fromEntries(new URLSearchParams(hash.slice(1)));

/** The view, the site, and the node on one side. What the page lacks is left out. */
function state() {
  const given = parse(location.hash);
  const view = all("main > section").find(({ id }) => id === given.view)?.id ?? document.querySelector("main").dataset.start;
  return { ...given, view, site: all(`#${view} .details`).find(({ id }) => id === given.site)?.id };
}

/** The pane that was `clicked` moves only to keep its box in sight. */
function go(next, clicked) {
  if (address(next) !== location.hash) history.pushState(null, "", address(next));
  render(clicked);
}

function render(clicked) {
  const now = state();
  const [focused, list] = [document.activeElement, document.activeElement.closest(".neighbours")];
  const kind = focused.matches(".feeds") ? ".feeds" : ".uses";
  const section = document.getElementById(now.view);
  const marks = ["selected", "selecting", "picked", "feeds", "uses"];
  for (const element of all(marks.map((mark) => `.${mark}`).join())) element.classList.remove(...marks);
  for (const each of all("main > section")) each.hidden = each !== section;
  for (const details of all(".details")) details.hidden = details.id !== now.site;
  for (const element of now.site ? all(`[data-sites~="${now.site}"]`, section) : []) element.classList.add("selected");
  section.classList.toggle("selecting", Boolean(now.site || now.before || now.after));
  for (const element of all(".pane", section).filter((pane) => pane.offsetParent)) {
    if (!panes.has(element)) panes.set(element, new Pane(element));
    const pane = panes.get(element);
    pane.pick(now[pane.side]);
    if (pane !== clicked) pane.reveal(all(pane.box(now[pane.side]) ? ".box.picked" : ".box.selected", element));
    else if (now[pane.side]) pane.keepInSight();
  }
  for (const button of all("nav button")) {
    const { view, site } = button.dataset;
    button.setAttribute("aria-current", view === now.view && (!site || site === now.site));
    button.tabIndex = view === now.view && site === now.site ? 0 : -1; // the list is one stop for Tab
  }
  const current = document.querySelector('nav [tabindex="0"]');
  current.scrollIntoView({ block: "nearest", inline: "nearest" });
  // What had the focus may be gone or hidden now. After a link along an edge, Enter goes on in the same direction.
  const onward = list?.offsetParent && (list.querySelector(kind) ?? list.querySelector("a"));
  const isLost = focused !== document.body && !focused.offsetParent;
  const next = now.view === "report" ? section : onward || ((isLost || focused.closest("nav")) && current);
  if (next) next.focus();
}

const detailsHeight = () => document.querySelector(".figure:not([hidden]) .details:not([hidden])")?.offsetHeight ?? 0;

/** Without a height, they fit their text again. The style sheet leaves the graphs some room. */
function resizeDetails(height) {
  document.body.style.setProperty("--details", height === undefined ? "" : `${clamp(height, 40, innerHeight)}px`);
  for (const button of all("[data-enlarge]")) button.textContent = height === undefined ? "Enlarge" : "Reset";
  for (const pane of visiblePanes()) pane.keepInSight();
}

const enlarge = () => resizeDetails(document.body.style.getPropertyValue("--details") ? undefined : innerHeight);

function hideDetails() {
  document.body.classList.toggle("compact");
  for (const pane of visiblePanes()) pane.keepInSight();
}

function widen(side) {
  document.body.dataset.wide = side;
  render();
}

function step(by, selector) {
  const buttons = all("nav button");
  const at = buttons.findIndex((button) => button.tabIndex === 0);
  (by > 0 ? buttons.slice(at + 1) : buttons.slice(0, at).reverse()).find((button) => button.matches(selector))?.click();
}

/** To the first input or user. With only a match selected, it starts from that match's result. */
function follow(kind) {
  const pane = visiblePanes().find(({ side }) => state()[side]) ?? visiblePanes().at(-1);
  const start = pane && !state()[pane.side] && all(".box.selected", pane.svg).at(-1);
  if (start) go({ ...state(), [pane.side]: start.dataset.node });
  const link = pane?.element.querySelector(`.neighbours:not([hidden]) .${kind}`);
  if (link) go(parse(link.hash));
}

const zoom = (action) => visiblePanes().forEach((pane) => pane.actions[action]());
const keys = {
  j: () => step(1, "[data-site]"),
  k: () => step(-1, "[data-site]"),
  i: () => follow("feeds"),
  u: () => follow("uses"),
  "+": () => zoom("in"),
  "=": () => zoom("in"),
  "-": () => zoom("out"),
  f: () => zoom("fit"),
  w: () => widen({ after: "before", before: "" }[document.body.dataset.wide] ?? "after"),
  d: hideDetails,
  e: enlarge,
  r: () => go({ view: "report" }),
  Escape: () => go({ view: state().view }),
};
const arrows = { ArrowDown: () => step(1, "*"), ArrowUp: () => step(-1, "*") };

document.onkeydown = (event) => {
  const isInList = event.target === document.body || event.target.closest("nav");
  const action = keys[event.key] ?? (isInList && arrows[event.key]);
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
for (const splitter of all(".splitter")) {
  splitter.querySelector("button").onclick = enlarge;
  splitter.onpointerdown = (press) => {
    const height = detailsHeight();
    if (press.target === splitter) drag((move) => resizeDetails(height + press.y - move.y));
  };
  splitter.onkeydown = (event) => {
    const by = { ArrowUp: 40, ArrowDown: -40 }[event.key];
    if (!by) return;
    event.preventDefault();
    resizeDetails(detailsHeight() + by);
  };
}
document.onclick = (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault(); // the browser would drop the focus
  go(parse(link.hash));
};
for (const button of all("nav button")) button.onclick = () => go({ view: button.dataset.view, site: button.dataset.site });
window.onhashchange = () => render();
render();
