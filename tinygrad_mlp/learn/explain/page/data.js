// Everything drawn here was computed in Python; __init__.py describes the data.
//
// A vertex is a box of the graph. A quantity is an array with a name, such as a vertex's value or
// its gradient so far. An element is { quantity, index }, with its index in the flat array.

const { vertices, steps, weights, trend, quantities, arrays, mostBytes } = JSON.parse(
  byId("data").textContent,
);

const seed = steps.findIndex((step) => step.phase === "backward");
let now = 0; // the step on show
let chosen = null; // the element on show
let showsAllDigits = false;

// Python refers to things by number.
quantities.forEach((quantity, number) => {
  Object.assign(quantity, { number, array: arrays[quantity.array] });
});
for (const vertex of vertices) {
  vertex.inputs = vertex.inputs.map((k) => vertices[k]);
  Object.assign(vertex, { value: quantities[vertex.value], grad: quantities[vertex.grad] });
  Object.assign(vertex, { computedAt: -1, sharesAt: [] });
}
for (const weight of weights) weight.vertex = vertices[weight.vertex];

// When each quantity is computed or first read, and when each vertex gets its shares.
steps.forEach((step, at) => {
  step.vertex = vertices[step.vertex];
  for (const working of [step.working, ...step.insides, step.addition].filter(Boolean)) {
    working.reads = working.reads.map((k) => quantities[k]);
    working.parts = working.parts.map((k) => quantities[k]);
    working.result = quantities[working.result];
    for (const quantity of [...working.parts, working.result]) quantity.madeAt = at;
    for (const quantity of working.reads) quantity.firstReadAt ??= at;
  }
  step.result = (step.addition ?? step.working).result;
  if (step.share) step.share.source = vertices[step.share.source];
  if (step.phase === "forward") step.vertex.computedAt = at;
  else (step.share?.source ?? step.vertex).sharesAt.push(at);
});

const sharesSoFar = (vertex) => vertex.sharesAt.filter((at) => at <= now).length;
const isComplete = (vertex) => vertex.sharesAt.at(-1) <= now;
const firstSeenAt = (quantity) => quantity.madeAt ?? quantity.firstReadAt ?? seed;

/** Whether `vertex` is an earlier one, after the user has changed its numbers. */
const isChanged = (vertex) => !vertex.op && vertex.inputs.length > 0;
