// Moving between steps

const lines = steps.map(({ phase, formula }, at) => {
  const line = html("li", { "data-phase": phase }, formula.join("; "));
  line.addEventListener("click", () => show(at));
  return line;
});
byId("lines").append(...lines);

function show(at) {
  now = Math.max(0, Math.min(at, steps.length - 1));
  const step = steps[now];
  document.body.dataset.phase = step.phase;
  byId("slider").value = now;
  byId("counter").textContent = `Step ${now + 1} of ${steps.length}`;
  byId("forward").ariaPressed = now < seed;
  byId("backward").ariaPressed = now >= seed;
  byId("previous").ariaDisabled = now === 0;
  byId("next").ariaDisabled = now === steps.length - 1;
  updateGraph(step);
  updateLayers(step);
  updateDetail(step);
  lines.forEach((line, at) => setClasses(line, { current: at === now, ahead: at > now }));
  centre(byId("lines"), lines[now]);
}

/** Go to where `vertex` gets its gradient; in the forward pass, its value or its first use. */
function visit(vertex) {
  const isUser = (step) => step.reads.some((k) => vertices[k] === vertex);
  if (now >= seed && vertex.sharesAt.length) show(vertex.sharesAt.at(-1));
  else show(vertex.op ? vertex.computedAt : steps.findIndex(isUser));
}

function switchTheme() {
  const { style } = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark;
  style.colorScheme = isDark ? "light" : "dark";
}

byId("slider").max = steps.length - 1;
byId("slider").addEventListener("input", (event) => show(Number(event.target.value)));
byId("forward").addEventListener("click", () => show(0));
byId("backward").addEventListener("click", () => show(seed));
byId("previous").addEventListener("click", () => show(now - 1));
byId("next").addEventListener("click", () => show(now + 1));
byId("theme").addEventListener("click", switchTheme);
document.addEventListener("keydown", (event) => {
  const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10 };
  const move = { ...moves, Home: -Infinity, End: Infinity }[event.key];
  if (move === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  show(now + move);
});

if (layers.length > 1) drawLayers();
show(0);
