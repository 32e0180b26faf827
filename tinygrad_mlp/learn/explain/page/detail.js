// This step: its formula, its arrays, and what it has to teach.

const MOST_LISTED = 8;

const figure = (quantity, remark) => new Figure(quantity, remark && ` ${remark}`).element;
const flow = (...parts) => html("div", { class: "flow" }, ...parts);
const formula = ({ lines }) => html("pre", { class: "formula" }, lines.join("\n"));

/** A sign and what follows it, which stay together when the line wraps. */
function then(sign, result) {
  return html("div", { class: "then" }, html("div", { class: "sign" }, sign), result);
}

function lesson(title, explanation, ...rest) {
  const parts = [html("h2", {}, title), explanation && html("p", {}, ...explanation), ...rest];
  return html("section", { class: "lesson" }, ...parts);
}

function siteLine(place, text) {
  return html("p", { class: "site" }, html("span", {}, place), " ", text && code(text));
}

/** What goes in, the parts that have a line of their own, and what comes out. */
function arraysOf({ reads, parts, result }, remark) {
  const listed = reads.slice(0, MOST_LISTED).map((quantity) => figure(quantity));
  if (reads.length > MOST_LISTED) listed.push(`and ${reads.length - MOST_LISTED} more`);
  const between = parts.map((quantity) => then("→", figure(quantity)));
  return flow(...listed, ...between, then("→", figure(result, remark)));
}

function insideLesson(inside) {
  const parts = inside.parts.map((quantity) => figure(quantity));
  return lesson(`Inside ${inside.op}`, null, formula(inside), parts.length && flow(...parts));
}

function changeLesson({ name, inputs: [original] }) {
  return lesson("Changed between two uses", [
    ...[code(name), " is ", code(original.name), " with the numbers that it held by this use."],
    " Each use has its own numbers in its rule, and all add to the one gradient.",
  ]);
}

function broadcastLesson({ source, usedAs, summedAxes }) {
  const axes = `${summedAxes.length > 1 ? "axes" : "axis"} ${summedAxes.join(", ")}`;
  return lesson("Broadcast forward, so sum backward", [
    code(source.name),
    ` has shape ${shapeText(source.value.array.shape)} and was used as ${shapeText(usedAs)}. Each of
    its elements gets the sum of the gradients from all the places where it acted: along ${axes}.`,
  ]);
}

function reuseLesson(vertex, addition) {
  const [arrived, expected] = [sharesSoFar(vertex), vertex.sharesAt.length];
  const first = clamp(arrived - MOST_LISTED / 2, 0, Math.max(0, expected - MOST_LISTED));
  const items = vertex.sharesAt.slice(first, first + MOST_LISTED).map((at) => {
    const sent = at > now ? "still to come" : brief(steps[at].working.result.array);
    const state = at > now ? "waiting" : at === now ? "now" : "";
    const sender = link(() => go(at), code(steps[at].vertex.name));
    return html("li", { class: state }, "from ", sender, `: ${sent}`);
  });
  const wait = vertex.op
    ? "Its own rule must wait: run now, it would pass on only part of the gradient."
    : "Its gradient is not complete yet.";
  const done = `All have arrived${vertex.op ? ", so its own rule can run, once" : ""}.`;
  return lesson(
    `Used ${expected} times, so add ${expected} shares`,
    [code(vertex.name), ` gets a share from each use. ${arrived < expected ? wait : done}`],
    addition &&
      flow(
        figure(addition.reads[0], "before"),
        then("+", figure(addition.reads[1])),
        then("=", figure(addition.result, arrived < expected && "so far")),
      ),
    html("ol", { start: first + 1 }, ...items),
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
  const key = (attributes, text) => html("span", {}, html("i", attributes), text);
  return html(
    "p",
    { class: "legend" },
    key({ style: `background: ${colour(SHADES, 70)}` }, "positive"),
    key({ style: `background: ${colour(-SHADES, 70)}` }, "negative"),
    key({ class: "chosen" }, "the chosen number"),
    key({ class: "source" }, "what it came from"),
    "~ is a root mean square. Click a number to see its arithmetic.",
    " ← and → step; in an array they choose, until you press Esc.",
  );
}

function titleOf({ phase, vertex, share }) {
  const word = html("span", {}, phase === "forward" ? "Forward" : "Backward");
  if (now === seed) return [word, " from ", code(vertex.name)];
  return [word, ` through ${vertex.op}`, ...(share ? [", to ", code(share.source.name)] : [])];
}

function updateDetail(step) {
  const { vertex, site, working, insides, share, addition } = step;
  const layer = now !== seed && vertex.layer;
  const isReused = share?.source.sharesAt.length > 1;
  figures = [];
  fill(byId("detail"), {}, [
    html("h1", {}, ...titleOf(step)),
    site && siteLine(site.place, site.text),
    layer && siteLine(`in ${layer.kind} ${layer.name}`, layer.line),
    formula(working),
    now === seed
      ? flow(figure(vertex.value), figure(working.result))
      : arraysOf(working, isReused && !addition && "so far"),
    now === seed && seedLesson(vertex),
    ...insides.map(insideLesson),
    ...(now === seed ? [] : [...new Set(vertex.inputs)].filter(isChanged).map(changeLesson)),
    share?.summedAxes.length && broadcastLesson(share),
    isReused && reuseLesson(share.source, addition),
    legend(),
  ]);
}
