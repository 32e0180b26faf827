"use strict";

// Building elements. Names and source lines are the user's, so they enter only as text nodes.

const byId = (id) => document.getElementById(id);

// From one character beyond ASCII to the last of its phrase.
const FOREIGN_PHRASE = /([^\0-\x7f](?:[\w ]*[^\0-\x7f])*)/;

/** Left to itself, a browser would swap two Arabic names around the operator between them. */
function isolated(text) {
  return text.split(FOREIGN_PHRASE).map((piece, k) => {
    if (k % 2 === 0) return piece;
    const phrase = document.createElement("bdi");
    phrase.textContent = piece;
    return phrase;
  });
}

/** An attribute that is a function listens for that event. A child that is false is left out. */
function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key, value);
    else element.setAttribute(key, value);
  }
  const nodes = (child) => (typeof child === "string" ? isolated(child) : child);
  element.replaceChildren(...children.filter(Boolean).flatMap(nodes));
  return element;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(byId("wires").namespaceURI, tag), attributes, children);
}

const code = (text) => html("code", {}, text);
const link = (click, ...children) => html("button", { class: "link", click }, ...children);
const range = (start, count) => Array.from({ length: count }, (_, k) => start + k);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

/** Text that is set is laid out afresh even if it is the same, which a large graph would feel. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function setClasses(element, classes) {
  for (const [name, on] of Object.entries(classes)) element.classList.toggle(name, Boolean(on));
}

/**
 * Scroll `pane` to `element`, and to `companion` too if both fit. Unlike scrollIntoView, this
 * leaves a notebook around the page where it is.
 */
function centre(pane, element, companion = element) {
  const [outer, a, b] = [pane, element, companion].map((e) => e.getBoundingClientRect());
  const distance = (start, end, room) => {
    const [low, high] = [Math.min(a[start], b[start]), Math.max(a[end], b[end])];
    const middle = high - low <= room ? (low + high) / 2 : (a[start] + a[end]) / 2;
    return middle - outer[start] - room / 2;
  };
  pane.scrollBy(
    distance("left", "right", pane.clientWidth),
    distance("top", "bottom", pane.clientHeight),
  );
}

/** Makes many buttons one stop of the Tab key; ↑ and ↓ move among them. Returns `setStop`. */
function oneTabStop(buttons) {
  let stop = buttons[0];
  const setStop = (button) => {
    stop.tabIndex = -1;
    (stop = button).tabIndex = 0;
  };
  buttons.forEach((button, k) => {
    button.tabIndex = k === 0 ? 0 : -1;
    button.addEventListener("focus", () => setStop(button));
    button.addEventListener("keydown", (event) => {
      const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
      if (!move) return;
      event.preventDefault();
      buttons[k + move]?.focus();
    });
  });
  return setStop;
}
