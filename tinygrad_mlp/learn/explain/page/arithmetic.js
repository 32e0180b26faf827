// Writing out one element from its recipe; recipes.py describes the forms. Nothing is computed.
//
// An expression is { tokens, binds }, where `binds` is how tightly it holds together. A token is
// text, a number { array, index } with its `quantity` if it has one, or a break before a term.

const MOST_TERMS = 1000;
const MOST_TERMS_ON_A_LINE = 3;
const BREAK = Symbol("break");

/** Thrown where it would take positions that the page had no room for. */
class NotKept extends Error {}

const atom = (...tokens) => ({ tokens, binds: "ATOM" });
const isNumber = ({ tokens }) => tokens.length === 1 && Boolean(tokens[0].array);

/** The tokens, fit to stand beside an operator. A negative number takes its brackets later. */
function enclosed(expression, bare = ["ATOM"]) {
  if (isNumber(expression)) return [{ ...expression.tokens[0], besideOperator: true }];
  return bare.includes(expression.binds) ? expression.tokens : ["(", ...expression.tokens, ")"];
}

/** The tokens of `count` terms, with `separator` between them. */
function series(count, separator, term) {
  const gap = count > MOST_TERMS_ON_A_LINE ? [BREAK, separator] : [separator];
  const shown = range(0, Math.min(count, MOST_TERMS));
  const tokens = shown.flatMap((k) => [...(k ? gap : []), ...term(k)]);
  return count > MOST_TERMS ? [...tokens, ...gap, `… ${count - MOST_TERMS} more`] : tokens;
}

function sum(count, term) {
  if (count <= 1) return count ? term(0) : atom("0");
  const tokens = series(count, " + ", (k) => enclosed(term(k), ["ATOM", "POWER", "PRODUCT"]));
  return { tokens, binds: "SUM" };
}

/** Where `places`, which has an entry for each element of `shape`, sends the one at `index`. */
function lookUp(places, index, shape) {
  if (places.strides) {
    return unravel(index, shape).reduce(
      (at, k, axis) => at + k * places.strides[axis],
      places.offset,
    );
  }
  const place = numberAt(arrays[places.array], index);
  if (place === undefined) throw new NotKept();
  return place;
}

/** For each element of a scatter's result, the operands' elements that land on it. */
function arrivals({ parts }) {
  const landed = new Map();
  for (const { operand, places } of parts) {
    for (let index = 0; index < sizeOf(operand.shape); index++) {
      const place = lookUp(places, index, operand.shape);
      if (!landed.has(place)) landed.set(place, []);
      landed.get(place).push([operand, index]);
    }
  }
  return landed;
}

const FORMS = {
  quantity: ({ number }, index) =>
    atom({ quantity: quantities[number], array: quantities[number].array, index }),

  numbers: ({ array }, index) => atom({ array: arrays[array], index }),

  // Of the pieces, every second one is the number of an operand.
  map({ shape, pieces, binds, operands }, index) {
    const written = operands.map((operand) => expandAt(operand, unravel(index, shape)));
    if (pieces.join("") === "0" && written.length) return written[0];
    const tokens = pieces.flatMap((piece, k) => {
      if (k % 2 === 0) return piece;
      const isArgument = /(\(|, )$/.test(pieces[k - 1]) && /^[),]/.test(pieces[k + 1]);
      return isArgument ? written[piece].tokens : enclosed(written[piece]);
    });
    return { tokens, binds };
  },

  gather: ({ shape, operand, places }, index) => expand(operand, lookUp(places, index, shape)),

  scatter(recipe, index) {
    recipe.arrivals ??= arrivals(recipe);
    const terms = recipe.arrivals.get(index) ?? [];
    return sum(terms.length, (k) => expand(...terms[k]));
  },

  reduce({ function: called, axes, operand }, index) {
    const name = called.replace(/^cum/, "");
    const isRunning = name !== called;
    const kept = operand.shape.map((n, axis) => (axes.includes(axis) && !isRunning ? 1 : n));
    const place = unravel(index, kept);
    const lengths = axes.map((axis) => (isRunning ? place[axis] + 1 : operand.shape[axis]));
    const term = (k) => {
      const along = unravel(k, lengths);
      return expandAt(
        operand,
        place.map((at, axis) => along[axes.indexOf(axis)] ?? at),
      );
    };
    if (name === "sum") return sum(sizeOf(lengths), term);
    return atom(`np.${name}([`, ...series(sizeOf(lengths), ", ", (k) => term(k).tokens), "])");
  },

  // A vector on the left has no row, and one on the right no column.
  matmul({ shape, operands: [left, right] }, index) {
    const stack = unravel(index, shape);
    const column = right.shape.length > 1 ? [stack.pop()] : [];
    const row = left.shape.length > 1 ? [stack.pop()] : [];
    return sum(left.shape.at(-1), (k) => {
      const a = expandAt(left, [...stack, ...row, k]);
      const b = expandAt(right, [...stack, k, ...column]);
      return { tokens: [...enclosed(a), " * ", ...enclosed(b)], binds: "PRODUCT" };
    });
  },
};

const expand = (recipe, index) => FORMS[recipe.form](recipe, index);
const expandAt = (recipe, place) => expand(recipe, ravel(place, recipe.shape));

/** The tokens that make `element`, or null if there is no arithmetic to show. */
function arithmeticOf({ quantity, index }) {
  try {
    return quantity.recipe ? expand(quantity.recipe, index).tokens : null;
  } catch (error) {
    if (error instanceof NotKept) return null;
    throw error;
  }
}
