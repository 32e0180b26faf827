"use strict";

// Everything drawn here was computed in Python; __init__.py describes the data. Names and source
// lines are the user's, so they enter the page only as text nodes.
const { vertices, steps, layers, arrays } = JSON.parse(byId("data").textContent);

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

/** Text that is set is laid out afresh even if it is the same, which a large graph would feel. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function setClasses(element, classes) {
  for (const [name, on] of Object.entries(classes)) element.classList.toggle(name, Boolean(on));
}

/** Unlike scrollIntoView, this leaves a notebook around the page where it is. */
function centre(pane, element) {
  const [outer, inner] = [pane.getBoundingClientRect(), element.getBoundingClientRect()];
  pane.scrollBy(
    inner.x + inner.width / 2 - (outer.x + outer.width / 2),
    inner.y + inner.height / 2 - (outer.y + outer.height / 2),
  );
}
