// Moving between steps and elements, and keeping the place in the address.

const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;

const lines = steps.map(({ phase, working }, at) =>
  html("button", { "data-phase": phase, click: () => go(at) }, working.lines.join("; ")),
);
const setLinesStop = oneTabStop(lines);

/** Redrawing removes buttons. If one had the focus, the keyboard goes on from `successor`. */
function keepingFocus(successor, redraw) {
  const focused = document.activeElement;
  redraw();
  if (!focused.isConnected) successor.focus({ preventScroll: true });
}

/** Where the reader has chosen nothing: a flaw in the result, or else its first number. */
function firstElement({ result: quantity }) {
  const { shape, flaws, window } = quantity.array;
  const index = flaws[0]?.first ?? window[0] * widthOf(quantity.array) + window[1];
  return sizeOf(shape) ? { quantity, index } : null;
}

function show(at, element) {
  now = clamp(at, 0, steps.length - 1);
  const step = steps[now];
  chosen = element ?? firstElement(step);
  document.body.dataset.phase = step.phase;
  byId("slider").value = now;
  byId("counter").textContent = `Step ${now + 1} of ${steps.length}`;
  byId("forward").ariaPressed = now < seed;
  byId("backward").ariaPressed = now >= seed;
  byId("previous").ariaDisabled = now === 0;
  byId("next").ariaDisabled = now === steps.length - 1;
  keepingFocus(byId(element ? "equations" : "detail"), () => {
    updateDetail(step);
    updateElement();
  });
  updateSizes(step);
  updateGraph(step);
  lines.forEach((line, at) => setClasses(line, { current: at === now, ahead: at > now }));
  setLinesStop(lines[now]);
  centre(byId("lines"), lines[now]);
  for (const pane of [byId("detail"), document.querySelector("main")]) pane.scrollTo(0, 0);
}

function go(at, element) {
  show(at, element);
  remember("replaceState", element);
}

function choose(element) {
  chosen = element;
  keepingFocus(byId("equations"), updateElement);
  remember("replaceState", element);
}

/** Go to the step that computed `element`. The browser's Back button returns from there. */
function follow({ quantity, index }) {
  if ((quantity.madeAt ?? now) === now) return choose({ quantity, index });
  show(quantity.madeAt, { quantity, index });
  remember("pushState", chosen);
}

/** Go to where `vertex` gets its gradient; in the forward pass, its value or its first use. */
function visit(vertex) {
  go(now >= seed && vertex.sharesAt.length ? vertex.sharesAt.at(-1) : firstSeenAt(vertex.value));
}

function remember(method, element) {
  if (location.protocol === "about:") return; // a notebook's frame has no address
  const choice = element ? `&array=${element.quantity.number}&element=${element.index}` : "";
  history[method](null, "", `#step=${now + 1}${choice}`);
}

function showAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const [step, number, index] = ["step", "array", "element"].map((key) =>
    parseInt(fields.get(key)),
  );
  const quantity = quantities[number];
  const exists = quantity && index >= 0 && index < sizeOf(quantity.array.shape);
  show((step || 1) - 1, exists ? { quantity, index } : null);
}

function onKey(event) {
  const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10 };
  const move = { ...moves, Home: -Infinity, End: Infinity }[event.key];
  const isTaken = event.defaultPrevented || event.target === byId("place") || hasModifier(event);
  if (move === undefined || isTaken) return;
  event.preventDefault();
  go(now + move);
}

function switchTheme() {
  const { style } = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark;
  style.colorScheme = isDark ? "light" : "dark";
}

byId("slider").max = steps.length - 1;
byId("slider").addEventListener("input", (event) => go(Number(event.target.value)));
byId("forward").addEventListener("click", () => go(0));
byId("backward").addEventListener("click", () => go(seed));
byId("previous").addEventListener("click", () => go(now - 1));
byId("next").addEventListener("click", () => go(now + 1));
byId("theme").addEventListener("click", switchTheme);
byId("place").addEventListener("change", chooseTyped);
byId("digits").addEventListener("change", (event) => {
  showsAllDigits = event.target.checked;
  updateElement();
});
document.addEventListener("keydown", onKey);
addEventListener("hashchange", showAddress);

byId("lines").append(...lines.map((line) => html("li", {}, line)));
drawGraph();
drawFirstFlaw();
if (weights.length > 1) drawSizes();
showAddress();

// A phone is turned, or a notebook shows a frame that it had loaded out of sight.
let drawnWidth = innerWidth;
new ResizeObserver(() => {
  routeEdges();
  if (drawnWidth === innerWidth) return updateGraph(steps[now]);
  drawnWidth = innerWidth;
  show(now, chosen);
}).observe(byId("viewport"));
