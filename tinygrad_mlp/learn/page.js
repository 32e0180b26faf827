"use strict";

// Everything drawn here was computed in Python; page.py describes the data. Names and source
// lines are the user's, so they enter the page only as text nodes.
const { vertices, steps, layers, arrays } = JSON.parse(byId("data").textContent);

const BOX = { width: 176, height: 40, padding: 9 };
const PITCH = { x: 196, y: 60 };
const MARGIN = 16;
const SHADES = 20; // of an array's cells, on each side of zero
const MOST_LISTED = 8;

const seed = steps.findIndex((step) => step.phase === "backward");
let now = 0;

// When each vertex gets its value, and each share of its gradient.
for (const vertex of vertices) Object.assign(vertex, { computedAt: -1, sharesAt: [] });
steps.forEach((step, at) => {
  if (step.phase === "forward") vertices[step.vertex].computedAt = at;
  else vertices[step.share ? step.share.source : step.vertex].sharesAt.push(at);
});

const sharesSoFar = (vertex) => vertex.sharesAt.filter((at) => at <= now).length;
const isComplete = (vertex) => vertex.sharesAt.at(-1) <= now;

// Building elements

function byId(id) {
  return document.getElementById(id);
}

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children.filter(Boolean));
  return element;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);
}

const code = (text) => html("code", {}, text);

function setClasses(element, classes) {
  for (const [name, on] of Object.entries(classes)) element.classList.toggle(name, Boolean(on));
}

// The graph

const left = (vertex) => MARGIN + vertex.column * PITCH.x;
const above = (vertex) => MARGIN + vertex.row * PITCH.y;
const shorten = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

/** Straight down the source's own column, then across in the gap above the consumer. */
function drawEdge(source, consumer) {
  const side = Math.sign(source.column - consumer.column);
  const from = { x: left(source) + BOX.width / 2, y: above(source) + BOX.height };
  const to = { x: left(consumer) + BOX.width * (0.5 + 0.3 * side), y: above(consumer) };
  const [turn, bend] = [to.y - (PITCH.y - BOX.height) / 2, 6];
  const across = `V${turn - bend} q0,${bend} ${-side * bend},${bend}
    H${to.x + side * bend} q${-side * bend},0 ${-side * bend},${bend}`;
  const d = `M${from.x},${from.y} ${side ? across : ""} V${to.y}`;
  return { source, consumer, from, to, element: svg("path", { class: "edge", d }) };
}

function drawVertex(vertex) {
  const kind = vertex.op ?? (vertex.grad === null ? "constant" : "");
  const label = vertex.name.startsWith(kind) ? "" : shorten(kind, 13);
  const [start, end] = [BOX.padding, BOX.width - BOX.padding];
  vertex.summary = svg("text", { class: "summary", x: start, y: 32 });
  vertex.status = svg("text", { class: "status right", x: end, y: 32 });
  vertex.element = svg(
    "g",
    { class: "vertex", transform: `translate(${left(vertex)},${above(vertex)})` },
    svg("title", {}, `${vertex.name} ${arrays[vertex.value].shape}`),
    svg("rect", { width: BOX.width, height: BOX.height, rx: vertex.op ? 9 : 2 }),
    svg("text", { class: "name", x: start, y: 17 }, shorten(vertex.name, 22 - label.length)),
    svg("text", { class: "right", x: end, y: 17 }, label),
    vertex.summary,
    vertex.status,
  );
  setClasses(vertex.element, { constant: vertex.grad === null });
  vertex.element.addEventListener("click", () => visit(vertex));
  return vertex.element;
}

const edges = vertices.flatMap((vertex) => vertex.inputs.map((k) => drawEdge(vertices[k], vertex)));
const wires = svg("g", {}, ...edges.map((edge) => edge.element));
const arrows = svg("g", {});
fill(
  byId("graph"),
  {
    width: Math.max(...vertices.map(left)) + BOX.width + MARGIN,
    height: Math.max(...vertices.map(above)) + BOX.height + MARGIN,
  },
  [wires, ...vertices.map(drawVertex), arrows],
);

function statusOf(vertex) {
  const arrived = sharesSoFar(vertex);
  if (arrived === 0) return "";
  if (!isComplete(vertex)) return `has ${arrived} of ${vertex.sharesAt.length}`;
  const { shape, brief, size } = arrays[vertex.grad];
  return shape === "()" ? `grad ${brief}` : `|grad| ${size}`;
}

function updateGraph(step) {
  const current = vertices[step.vertex];
  const sources = step.share ? [step.share.source] : now < seed ? current.inputs : [];
  const involved = new Set(sources.map((k) => vertices[k]));
  for (const vertex of vertices) {
    const { shape, brief } = arrays[vertex.value];
    const ahead = vertex.computedAt > now;
    const status = statusOf(vertex);
    const summary = shape !== "()" ? shape : ahead ? "" : `= ${brief}`;
    vertex.summary.textContent = shorten(summary, 23 - status.length);
    vertex.status.textContent = status;
    setClasses(vertex.element, {
      ahead,
      complete: isComplete(vertex),
      current: vertex === current,
      involved: involved.has(vertex),
    });
  }
  arrows.replaceChildren();
  for (const { source, consumer, from, to, element } of edges) {
    const active = consumer === current && involved.has(source);
    const sent = (at) => at <= now && vertices[steps[at].vertex] === consumer;
    const travelled = source.sharesAt.some(sent);
    setClasses(element, { ahead: consumer.computedAt > now, travelled, active });
    if (!active) continue;
    wires.append(element); // on top of the edges that share its column
    const [tip, length] = step.share ? [from, 8] : [to, -8];
    arrows.append(svg("path", { class: "arrow", d: `M${tip.x},${tip.y} l-5,${length} h10 z` }));
  }
  const viewport = byId("viewport");
  viewport.scrollTo(
    left(current) + (BOX.width - viewport.clientWidth) / 2,
    above(current) - viewport.clientHeight / 2,
  );
}

// The size of each layer's gradient, on a logarithmic scale

function drawLayers() {
  const exponents = layers.map((layer) => layer.exponent).filter((e) => e !== null);
  const low = Math.floor(Math.min(...exponents) - 0.5);
  const high = Math.ceil(Math.max(...exponents));
  const few = layers.length <= 4;
  for (const layer of layers) {
    const broken = layer.exponent === null && layer.size !== "0";
    const length = layer.exponent === null ? Number(broken) : (layer.exponent - low) / (high - low);
    layer.name = vertices[layer.vertex].name;
    layer.bar = html(
      "div",
      { class: broken ? "bar broken" : "bar", title: `${layer.name}: ${layer.size}` },
      html("div", { style: `${few ? "width" : "height"}: ${100 * length}%` }),
    );
    layer.bar.addEventListener("click", () => show(vertices[layer.vertex].sharesAt.at(-1)));
  }
  const [first, last] = [layers[0], layers.at(-1)];
  const ticks = exponents.length ? [high, low].map((e) => html("span", {}, `1e${e}`)) : [];
  const rows = () => layers.flatMap(({ name, bar, size }) => [code(name), bar, code(size)]);
  const columns = () => [
    html(
      "div",
      { class: "chart" },
      html("div", { class: "scale" }, ...ticks),
      html("div", { class: "bars" }, ...layers.map((layer) => layer.bar)),
    ),
    html("div", { class: "ends" }, ...[first, last].map(({ name }) => html("span", {}, name))),
  ];
  fill(byId("layers"), {}, [
    html("h2", {}, "Size of each gradient ", html("span", {}, "root mean square, log scale")),
    ...(few ? [html("div", { class: "rows" }, ...rows())] : columns()),
    !few && html("p", {}, trend(first, last)),
  ]);
}

function trend(first, last) {
  const growth = first.exponent - last.exponent;
  const isKnown = first.exponent !== null && last.exponent !== null;
  const verdict = !isKnown || Math.abs(growth) < 3 ? "goes" : growth < 0 ? "vanishes" : "explodes";
  return `On the way back it ${verdict} from ${last.size} to ${first.size}.`;
}

function updateLayers(step) {
  for (const { vertex, bar } of layers.filter((layer) => layer.bar)) {
    const current = step.share?.source === vertex || vertices[step.vertex].inputs.includes(vertex);
    setClasses(bar, { reached: isComplete(vertices[vertex]), current });
  }
}

// Arrays

function colour(shade, strength) {
  if (shade === null) return "var(--broken)";
  const hue = shade < 0 ? "var(--negative)" : "var(--positive)";
  return `color-mix(in srgb, ${hue} ${(strength * Math.abs(shade)) / SHADES}%, var(--ground))`;
}

function numberTable({ numbers, shades }) {
  const cell = (text, shade) => html("td", { style: `background: ${colour(shade, 40)}` }, text);
  const row = (texts, r) => html("tr", {}, ...texts.map((text, c) => cell(text, shades[r][c])));
  return html("table", {}, ...numbers.map(row));
}

function heatMap({ shades, statistics, pooled }) {
  const [rows, columns] = [shades.length, shades[0].length];
  const cell = (shade, x, y) =>
    svg("rect", { x, y, width: 1, height: 1, style: `fill: ${colour(shade, 100)}` });
  const map = svg(
    "svg",
    {
      class: "heat",
      viewBox: `0 0 ${columns} ${rows}`,
      preserveAspectRatio: "none",
      width: Math.min(120, 24 * columns),
      height: Math.min(120, 16 * rows),
    },
    svg("title", {}, pooled ? "Each cell is the most extreme element of a block" : "Heat map"),
    ...shades.flatMap((row, y) => row.map((shade, x) => cell(shade, x, y))),
  );
  const facts = statistics.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]);
  return html("div", {}, map, html("dl", {}, ...facts));
}

function figure(name, index, kind = "gradient") {
  const array = arrays[index];
  return html(
    "figure",
    { class: kind, "data-name": name },
    html("figcaption", {}, code(name), array.shape === "()" ? "" : array.shape),
    array.numbers ? numberTable(array) : array.statistics ? heatMap(array) : "no elements",
  );
}

const valueOf = (vertex) => figure(vertex.name, vertex.value, "value");
const flow = (...parts) => html("div", { class: "flow" }, ...parts);

/** A sign and what follows it, which stay together when the line wraps. */
function then(sign, result, caption) {
  const mark = html("div", { class: "sign" }, sign, caption && html("small", {}, caption));
  return html("div", { class: "then" }, mark, result);
}

// This step

function lesson(title, explanation, ...rest) {
  const parts = [html("h2", {}, title), html("p", {}, ...explanation), ...rest];
  return html("section", { class: "lesson" }, ...parts);
}

function broadcastLesson({ source, returned, amount, summedAxes }) {
  const { name, value } = vertices[source];
  const axes = `${summedAxes.length > 1 ? "axes" : "axis"} ${summedAxes.join(", ")}`;
  return lesson(
    "Broadcast forward, so sum backward",
    [
      code(name),
      ` has shape ${arrays[value].shape} and was used as ${arrays[returned].shape}. Each of its
      elements acted in many places, so it gets the sum of the gradients from all of them.`,
    ],
    flow(figure("from the rule", returned), then("→", figure("summed", amount), `Σ ${axes}`)),
  );
}

function reuseLesson({ source, amount, total }) {
  const vertex = vertices[source];
  const [arrived, expected] = [sharesSoFar(vertex), vertex.sharesAt.length];
  const first = Math.max(0, Math.min(arrived - MOST_LISTED / 2, expected - MOST_LISTED));
  const items = vertex.sharesAt.slice(first, first + MOST_LISTED).map((at) => {
    const sent = at > now ? "still to come" : arrays[steps[at].share.amount].brief;
    const state = at > now ? "waiting" : at === now ? "now" : "";
    return html("li", { class: state }, "from ", code(vertices[steps[at].vertex].name), `: ${sent}`);
  });
  const wait = vertex.op
    ? "Its own rule must wait: run now, it would pass on only part of the gradient."
    : "Its gradient is not complete yet.";
  const done = `All have arrived${vertex.op ? ", so its own rule can run, once" : ""}.`;
  const before = arrived > 1 && steps[vertex.sharesAt[arrived - 2]].share.total;
  return lesson(
    `Used ${expected} times, so add ${expected} shares`,
    [code(vertex.name), ` gets a share from each use. ${arrived < expected ? wait : done}`],
    html("ol", { start: first + 1 }, ...items),
    arrived > 1 &&
      flow(
        figure("so far", before),
        then("+", figure("this share", amount)),
        then("=", figure(`d_${vertex.name}`, total)),
      ),
  );
}

function seedLesson({ name }) {
  return lesson("Backward starts from 1", [
    ...["From here on, ", code("d_x"), " is how fast ", code(name), " changes with ", code("x")],
    `. With itself it changes at rate 1. Each rule then turns the gradient at an op's output into
    the gradient at one of its inputs, from the newest op to the oldest.`,
  ]);
}

function legend() {
  const key = (shade, text) =>
    html("span", {}, html("i", { style: `background: ${colour(shade, 70)}` }), text);
  const hint = "Step with ← and →, or click a box.";
  return html("p", { class: "legend" }, key(SHADES, "positive"), key(-SHADES, "negative"), hint);
}

function updateDetail({ vertex: index, formula, reads, site, share }) {
  const vertex = vertices[index];
  const read = reads.slice(0, MOST_LISTED).map((k) => valueOf(vertices[k]));
  if (reads.length > MOST_LISTED) read.push(`and ${reads.length - MOST_LISTED} more`);
  let title, body;
  if (share) {
    const { name, sharesAt } = vertices[share.source];
    const reused = sharesAt.length > 1;
    const result = figure(reused ? `share of d_${name}` : `d_${name}`, share.amount);
    title = [html("span", {}, "Backward"), ` through ${vertex.op}, to `, code(name)];
    body = [
      flow(figure(`d_${vertex.name}`, vertex.grad), ...read, then("→", result)),
      share.summedAxes.length > 0 && broadcastLesson(share),
      reused && reuseLesson(share),
    ];
  } else if (now === seed) {
    title = [html("span", {}, "Backward"), " from ", code(vertex.name)];
    body = [flow(valueOf(vertex), figure(`d_${vertex.name}`, vertex.grad)), seedLesson(vertex)];
  } else {
    title = [html("span", {}, "Forward"), ` through ${vertex.op}`];
    body = [flow(...read, then("→", valueOf(vertex)))];
  }
  byId("detail").replaceChildren();
  fill(byId("detail"), {}, [
    html("h1", {}, ...title),
    site && html("p", { class: "site" }, site.place, code(site.text)),
    html("pre", { class: "formula" }, formula.join("\n")),
    ...body,
    legend(),
  ]);
}

// Moving between steps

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
