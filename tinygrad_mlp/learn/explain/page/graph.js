// The graph

const BOX = { width: 176, height: 40, padding: 9 };
const PITCH = { x: 196, y: 64 };
const [MARGIN, LANE, BEND] = [16, 10, 4];

const widest = (measure) => Math.max(0, ...vertices.map(measure));
const gridLeft = MARGIN + LANE * widest((vertex) => -vertex.lane);
const left = (vertex) => gridLeft + vertex.column * PITCH.x;
const above = (vertex) => MARGIN + vertex.row * PITCH.y;
const gridRight = widest(left) + BOX.width;
const shorten = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

/** A path that is going down at `x`, crosses to `toX` at height `y`, and turns down again. */
function cross(x, y, toX) {
  const bend = BEND * Math.sign(toX - x);
  if (bend === 0) return "";
  return `V${y - BEND} q0,${BEND} ${bend},${BEND} H${toX - bend} q${bend},0 ${bend},${BEND}`;
}

/** Edges cross only in the gaps between rows, each kind at a height of its own. */
function drawEdge(consumer, input) {
  const number = consumer.inputs[input];
  const source = vertices[number];
  const isLong = consumer.row > source.row + 1;
  const side = Math.sign(isLong ? source.lane : source.column - consumer.column);
  // An op that uses one array twice, as x * x does, gets two edges side by side.
  const [first, last] = [consumer.inputs.indexOf(number), consumer.inputs.lastIndexOf(number)];
  const twin = first === last ? 0 : input === first ? -7 : 7;
  const port = (vertex, offset) => left(vertex) + BOX.width * (0.5 + offset * side) + twin;
  const from = { x: port(source, isLong ? 0.3 : 0), y: above(source) + BOX.height };
  const to = { x: port(consumer, isLong ? 0.38 : 0.24), y: above(consumer) };
  const lane = (side < 0 ? gridLeft : gridRight) + LANE * source.lane;
  const route = isLong
    ? cross(from.x, from.y + 6, lane) + cross(lane, to.y - 7, to.x)
    : cross(from.x, from.y + 12 - 2 * side, to.x);
  const element = svg("path", { class: "edge", d: `M${from.x},${from.y} ${route} V${to.y}` });
  const carries = ({ vertex, share }) => vertices[vertex] === consumer && share.input === input;
  const travelledAt = source.sharesAt.find((at) => carries(steps[at]));
  return { consumer, from, to, element, travelledAt };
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

const edges = vertices.flatMap((vertex) => vertex.inputs.map((_, k) => drawEdge(vertex, k)));
const wires = svg("g", {}, ...edges.map((edge) => edge.element));
const arrows = svg("g", {});
const width = gridRight + LANE * widest((vertex) => vertex.lane) + MARGIN;
const height = widest(above) + BOX.height + MARGIN;
fill(
  byId("graph"),
  // A wide graph shrinks to fit, but only so far; then it scrolls.
  { viewBox: `0 0 ${width} ${height}`, width, style: `min-width: ${0.75 * width}px` },
  [wires, ...vertices.map(drawVertex), arrows],
);

function statusOf(vertex) {
  const arrived = sharesSoFar(vertex);
  if (arrived === 0) return "";
  if (!isComplete(vertex)) return `has ${arrived} of ${vertex.sharesAt.length}`;
  const { shape, brief, size } = arrays[vertex.grad];
  return shape === "()" ? `grad ${brief}` : `grad ~${size}`;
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
    setText(vertex.summary, shorten(summary, 23 - status.length));
    setText(vertex.status, status);
    setClasses(vertex.element, {
      ahead,
      complete: isComplete(vertex),
      current: vertex === current,
      involved: involved.has(vertex),
    });
  }
  arrows.replaceChildren();
  for (const { consumer, from, to, element, travelledAt } of edges) {
    const active = consumer.computedAt === now || travelledAt === now;
    setClasses(element, { ahead: consumer.computedAt > now, travelled: travelledAt < now, active });
    if (!active) continue;
    wires.append(element); // on top of the edges that share its column
    const [tip, length] = step.share ? [from, 8] : [to, -8];
    arrows.append(svg("path", { class: "arrow", d: `M${tip.x},${tip.y} l-5,${length} h10 z` }));
  }
  centre(byId("viewport"), (step.share ? vertices[step.share.source] : current).element);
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
  const all = (test) => layers.every(({ exponent }) => exponent !== null && test(exponent));
  const level = all((e) => e > 4) ? "huge" : all((e) => e < -8) ? "tiny" : "";
  const remark = level && ` It is ${level} in every layer.`;
  return `On the way back it ${verdict} from ${last.size} to ${first.size}.${remark}`;
}

function updateLayers(step) {
  for (const { vertex, bar } of layers.filter((layer) => layer.bar)) {
    const current = step.share?.source === vertex || vertices[step.vertex].inputs.includes(vertex);
    setClasses(bar, { reached: isComplete(vertices[vertex]), current });
  }
}
