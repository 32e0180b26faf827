// The graph. The browser sizes the boxes to fit their text, and the edges are drawn to fit them.

const [LANE, BEND, GAP] = [10, 4, 24]; // GAP is that between rows in style.css

const most = (measure) => Math.max(0, ...vertices.map(measure));
const edges = vertices.flatMap((consumer) =>
  consumer.inputs.map((source, input) => {
    const carries = ({ vertex, share }) => vertex === consumer && share.input === input;
    const { sharesAt } = isChanged(source) ? source.inputs[0] : source;
    const travelledAt = sharesAt.find((at) => carries(steps[at]));
    return { source, consumer, input, travelledAt, element: svg("path", { class: "edge" }) };
  }),
);
let setGraphStop;

function drawGraph() {
  const lanes = (side) => `${12 + LANE * most((vertex) => side * vertex.lane)}px`;
  byId("graph").style.padding = `12px ${lanes(1)} 12px ${lanes(-1)}`;
  byId("graph").append(...vertices.map(drawVertex));
  byId("edges").append(...edges.map((edge) => edge.element));
  const byRow = vertices.toSorted((a, b) => a.row - b.row || a.column - b.column);
  setGraphStop = oneTabStop(byRow.map((vertex) => vertex.element));
  routeEdges();
}

function kindOf(vertex) {
  if (vertex.layer) return vertex.layer.kind;
  if (vertex.op) return vertex.name.startsWith(vertex.op) ? "" : vertex.op;
  return isChanged(vertex) ? "changed" : vertex.grad ? "" : "no gradient";
}

/** All that a box will ever say is in it from the start, so that it keeps its size. */
function drawVertex(vertex) {
  const { array } = vertex.value;
  const count = vertex.sharesAt.length;
  const summary = array.shape.length ? shapeText(array.shape) : `= ${brief(array)}`;
  vertex.waiting = html("span", { class: "waiting" }, count > 1 && `has ${count} of ${count}`);
  vertex.element = html(
    "button",
    {
      class: vertex.op ? "vertex op" : vertex.grad ? "vertex" : "vertex constant",
      style: `grid-area: ${vertex.row + 1} / ${vertex.column + 1}`,
      click: () => visit(vertex),
    },
    html("span", {}, html("b", { class: "name" }, vertex.name), html("span", {}, kindOf(vertex))),
    html(
      "span",
      {},
      html("span", { class: array.shape.length ? "shape" : "number" }, summary),
      html(
        "span",
        { class: "status" },
        vertex.waiting,
        vertex.grad && html("span", { class: "grad" }, `grad ${brief(vertex.grad.array)}`),
      ),
    ),
    ...flawBadges(vertex),
  );
  return vertex.element;
}

/** A path that is going down at `x`, crosses to `toX` at height `y`, and turns down again. */
function cross(x, y, toX) {
  const bend = BEND * Math.sign(toX - x);
  if (Math.abs(toX - x) < 2 * BEND) return `V${y} H${toX}`;
  return `V${y - BEND} q0,${BEND} ${bend},${BEND} H${toX - bend} q${bend},0 ${bend},${BEND}`;
}

/** Edges cross only in the gaps between rows, each kind at a height of its own. */
function routeEdges() {
  for (const vertex of vertices) {
    const { offsetLeft, offsetTop, offsetWidth, offsetHeight } = vertex.element;
    vertex.box = { x: offsetLeft, y: offsetTop, width: offsetWidth, height: offsetHeight };
  }
  const left = Math.min(...vertices.map(({ box }) => box.x));
  const right = most(({ box }) => box.x + box.width);
  for (const edge of edges) {
    const { source, consumer, input } = edge;
    const isLong = consumer.row > source.row + 1;
    const side = Math.sign(isLong ? source.lane : source.column - consumer.column);
    // An op that uses one array twice, as x * x does, gets two edges side by side.
    const [first, last] = [consumer.inputs.indexOf(source), consumer.inputs.lastIndexOf(source)];
    const twin = first === last ? 0 : input === first ? -7 : 7;
    const port = ({ box }, offset) => box.x + box.width * (0.5 + offset * side) + twin;
    const from = { x: port(source, isLong ? 0.3 : 0), y: source.box.y + source.box.height };
    const to = { x: port(consumer, isLong ? 0.38 : 0.24), y: consumer.box.y };
    const lane = (side < 0 ? left : right) + LANE * source.lane;
    const route = isLong
      ? cross(from.x, from.y + 6, lane) + cross(lane, to.y - 7, to.x)
      : cross(from.x, from.y + GAP / 2 - 2 * side, to.x);
    edge.element.setAttribute("d", `M${from.x},${from.y} ${route} V${to.y}`);
    Object.assign(edge, { from, to });
  }
}

function updateGraph({ vertex: current, share }) {
  const involved = share ? [share.source] : now < seed ? current.inputs : [];
  for (const vertex of vertices) {
    const arrived = sharesSoFar(vertex);
    const waits = arrived > 0 && !isComplete(vertex);
    if (waits) setText(vertex.waiting, `has ${arrived} of ${vertex.sharesAt.length}`);
    setClasses(vertex.element, {
      waits,
      ahead: vertex.computedAt > now,
      complete: isComplete(vertex),
      current: vertex === current,
      involved: involved.includes(vertex),
    });
  }
  byId("arrows").replaceChildren();
  for (const { consumer, from, to, element, travelledAt } of edges) {
    const active = consumer.computedAt === now || travelledAt === now;
    setClasses(element, { ahead: consumer.computedAt > now, travelled: travelledAt < now, active });
    if (!active) continue;
    byId("edges").append(element); // on top of the edges that share its column
    const [tip, length] = share ? [from, 8] : [to, -8];
    byId("arrows").append(svg("path", { d: `M${tip.x},${tip.y} l-5,${length} h10 z` }));
  }
  if (!byId("graph").contains(document.activeElement)) setGraphStop(current.element);
  centre(byId("viewport"), current.element, involved[0]?.element);
}
