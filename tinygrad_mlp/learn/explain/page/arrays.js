// Reading and printing the numbers that arrays.py put in the page.

const sizeOf = (shape) => shape.reduce((size, length) => size * length, 1);
const widthOf = (array) => array.shape.at(-1) ?? 1; // leading axes are merged into rows
const isWhole = ({ window, shape }) => window[2] * window[3] === sizeOf(shape);

/** From an index in the flat array to one along each axis. */
function unravel(index, shape) {
  return shape.map((length, axis) => Math.floor(index / sizeOf(shape.slice(axis + 1))) % length);
}

/** The reverse. As in broadcasting, extra axes in front and axes of length 1 are passed over. */
function ravel(place, shape) {
  const own = place.slice(place.length - shape.length);
  return shape.reduce((index, length, axis) => index * length + (length > 1 ? own[axis] : 0), 0);
}

/** The number at `index`, or undefined if that lies outside the window that the page has kept. */
function numberAt(array, index) {
  const [top, left, rows, columns] = array.window;
  const row = Math.floor(index / widthOf(array)) - top;
  const column = (index % widthOf(array)) - left;
  if (row < 0 || row >= rows || column < 0 || column >= columns) return undefined;
  if (!array.numbers) {
    const { buffer } = Uint8Array.from(atob(array.bytes), (byte) => byte.charCodeAt(0));
    array.numbers = array.width === 4 ? new Float32Array(buffer) : new Float64Array(buffer);
  }
  return array.numbers[row * columns + column];
}

/** 44826 becomes 4.483e+4, since 44830 would pass for exact. */
function rounded(number, digits) {
  const short = Number(number.toPrecision(digits));
  const size = Math.abs(short);
  const isPlain = size >= 1e-4 && size < (short === number ? 1e6 : 10 ** digits);
  return isPlain || size === 0 ? String(short) : short.toExponential();
}

/** The number at `index` as Python would write it: to four digits, or to all that it has. */
function textAt(array, index, allDigits = false) {
  const number = numberAt(array, index);
  if (number === undefined) return "?";
  if (array.kind === "b") return number ? "True" : "False";
  if (array.kind !== "f" || !Number.isFinite(number)) return `${number}`.replace("Infinity", "inf");
  if (!allDigits) return rounded(number, 4);
  const stored = array.width === 4 ? Math.fround : Number;
  const digits = range(1, 17).find((count) => stored(number.toPrecision(count)) === number);
  return rounded(number, digits);
}

/** A single number as it is, and many by their root mean square. */
function brief(array) {
  if (sizeOf(array.shape) === 1) return textAt(array, 0);
  return array.flaws[0]?.kind ?? `~${rounded(Number(array.statistics.rms ?? 0), 2)}`;
}

const shapeText = (shape) => `(${shape.join(", ")}${shape.length === 1 ? "," : ""})`;
const placeText = (array, index) => unravel(index, array.shape).join(", ");

function elementText({ quantity: { name, array }, index }) {
  return array.shape.length ? `${name}[${placeText(array, index)}]` : name;
}
