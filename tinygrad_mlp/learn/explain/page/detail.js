// Arrays

const SHADES = 20; // of an array's cells, on each side of zero
const MOST_LISTED = 8;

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
  const outlines = new Map(); // one path for each shade is far quicker than an element per cell
  for (const [y, row] of shades.entries()) {
    for (const [x, shade] of row.entries()) {
      outlines.set(shade, `${outlines.get(shade) ?? ""}M${x},${y}h1v1h-1z`);
    }
  }
  const map = svg(
    "svg",
    {
      class: "heat",
      viewBox: `0 0 ${columns} ${rows}`,
      preserveAspectRatio: "none",
      width: Math.min(108, 24 * columns),
      height: Math.min(108, 16 * rows),
    },
    svg("title", {}, pooled ? "Each cell is the most extreme element of a block" : "Heat map"),
    ...[...outlines].map(([shade, d]) => svg("path", { d, style: `fill: ${colour(shade, 100)}` })),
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

function broadcastLesson({ source, returned, summedAxes }, returnedName, result) {
  const { name, value } = vertices[source];
  const axes = `${summedAxes.length > 1 ? "axes" : "axis"} ${summedAxes.join(", ")}`;
  return lesson(
    "Broadcast forward, so sum backward",
    [
      code(name),
      ` has shape ${arrays[value].shape} and was used as ${arrays[returned].shape}. Each of its
      elements acted in many places, so it gets the sum of the gradients from all of them.`,
    ],
    flow(figure(returnedName, returned), then("→", result, `sum ${axes}`)),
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

function ruleView(vertex, share, read) {
  const { name, sharesAt } = vertices[share.source];
  const reused = sharesAt.length > 1;
  const incoming = `d_${vertex.name}`;
  const result = figure(reused ? `share of d_${name}` : `d_${name}`, share.amount);
  const rule = (outgoing) => flow(figure(incoming, vertex.grad), ...read, then("→", outgoing));
  const reuse = reused && reuseLesson(share);
  if (share.summedAxes.length === 0) return [rule(result), reuse];
  // The rule of an addition passes its gradient on as it is, which leaves only the sum to show.
  if (share.returned === vertex.grad) return [broadcastLesson(share, incoming, result), reuse];
  const returned = "before the sum";
  return [rule(figure(returned, share.returned)), broadcastLesson(share, returned, result), reuse];
}

function legend() {
  const key = (shade, text) =>
    html("span", {}, html("i", { style: `background: ${colour(shade, 70)}` }), text);
  const hint = "~ is a root mean square. Step with ← and →.";
  return html("p", { class: "legend" }, key(SHADES, "positive"), key(-SHADES, "negative"), hint);
}

function updateDetail({ vertex: index, formula, reads, site, share }) {
  const vertex = vertices[index];
  const read = reads.slice(0, MOST_LISTED).map((k) => valueOf(vertices[k]));
  if (reads.length > MOST_LISTED) read.push(`and ${reads.length - MOST_LISTED} more`);
  let title, body;
  if (share) {
    title = [html("span", {}, "Backward"), ` through ${vertex.op}, to `];
    title.push(code(vertices[share.source].name));
    body = ruleView(vertex, share, read);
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
