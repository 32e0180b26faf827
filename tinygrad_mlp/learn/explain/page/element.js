// The chosen element: its value, and its arithmetic, once in names and once in numbers.

const MOST_EQUATIONS = 5;

function inNumbers(token) {
  if (!token.array) return token;
  const text = textAt(token.array, token.index, showsAllDigits);
  return token.besideOperator && text.startsWith("-") ? `(${text})` : text;
}

/** A name leads to the step that computed it. */
function inNames(token) {
  return token.quantity ? link(() => follow(token), elementText(token)) : inNumbers(token);
}

function splitAtBreaks(tokens) {
  const rows = [[]];
  for (const token of tokens) {
    if (token === BREAK) rows.push([]);
    else rows.at(-1).push(token);
  }
  return rows;
}

function valueLine(element) {
  const value = textAt(element.quantity.array, element.index, showsAllDigits);
  const name = html("b", { class: "subject" }, elementText(element));
  return html("p", {}, name, " = ", html("b", { class: "result" }, value));
}

/** A short expression has its numbers under its names. A long sum has a row for each term. */
function drawEquation({ element, tokens }) {
  const rows = splitAtBreaks(tokens);
  const sides = (row) => [
    html("span", { class: "names" }, ...row.map(inNames)),
    html("span", { class: "numbers" }, ...row.map(inNumbers)),
  ];
  const equation = html(
    "div",
    { class: rows.length > 1 ? "equation long" : "equation" },
    valueLine(element),
    html("div", {}, ...rows.flatMap(sides)),
  );
  const links = [...equation.querySelectorAll("button")];
  if (links.length) oneTabStop(links);
  return equation;
}

/** The equation of `element`, and then those of the few parts of this step that it mentions. */
function equationsFrom(element) {
  const equations = [];
  const queue = new Map([[elementText(element), element]]);
  for (const next of queue.values()) {
    const tokens = next.quantity.madeAt === now && arithmeticOf(next);
    if (!tokens) continue;
    equations.push({ element: next, tokens });
    const parts = tokens.filter((token) => token.quantity?.madeAt === now);
    const fresh = new Map(parts.map((part) => [elementText(part), part]));
    if (queue.size + fresh.size <= MOST_EQUATIONS)
      fresh.forEach((part, key) => queue.set(key, part));
  }
  return equations;
}

/** What to say of an element that has no arithmetic at this step. */
function remarkOn(element) {
  const { madeAt } = element.quantity;
  let remark = "This step cannot be written out for one element.";
  if (madeAt === undefined) remark = "It is given, and comes from no step.";
  else if (madeAt === seed) remark = "The backward pass starts from it.";
  else if (madeAt !== now)
    remark = link(() => follow(element), `It comes from step ${madeAt + 1}.`);
  else if (element.quantity.recipe)
    remark = "The page has no room for the positions that it needs.";
  return html("div", { class: "equation" }, valueLine(element), html("p", {}, remark));
}

function updateElement() {
  byId("element").hidden = !chosen;
  const equations = chosen ? equationsFrom(chosen) : [];
  const numbers = equations.flatMap(({ tokens }) => tokens.filter((token) => token.array));
  for (const each of figures) each.update(numbers);
  if (!chosen) return;
  const { array, name } = chosen.quantity;
  const isMissing = ({ array, index }) => numberAt(array, index) === undefined;
  const hasGaps = [{ array, index: chosen.index }, ...numbers].some(isMissing);
  fill(byId("chosen-name"), {}, [name]);
  byId("place").parentElement.hidden = array.shape.length === 0;
  byId("place").value = placeText(array, chosen.index);
  byId("place").setCustomValidity("");
  fill(byId("equations"), {}, [
    hasGaps && html("p", { class: "window" }, "A ? lies outside the window that this page keeps."),
    ...(equations.length ? equations.map(drawEquation) : [remarkOn(chosen)]),
  ]);
  byId("equations").scrollTo(0, 0);
}

/** Choose the element whose index has been typed. As in NumPy, -1 is the last. */
function chooseTyped({ target }) {
  const { shape } = chosen.quantity.array;
  const place = (target.value.match(/-?[\d.]+/g) ?? []).map(Number);
  const fits = (k, axis) => Number.isInteger(k) && -shape[axis] <= k && k < shape[axis];
  if (place.length === shape.length && place.every(fits)) {
    const fromFront = place.map((k, axis) => (k + shape[axis]) % shape[axis]);
    choose({ quantity: chosen.quantity, index: ravel(fromFront, shape) });
  } else {
    target.setCustomValidity(`Give one index for each axis of ${shapeText(shape)}, from 0.`);
    target.reportValidity();
  }
}
