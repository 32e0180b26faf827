// Numbers as colours, and the small map of a whole array that stands beside its table.

const SHADES = 20; // on each side of zero
const MOST_BLOCKS = 32; // along each side of a map

/** From -SHADES to SHADES, or NaN for what is not finite. */
function shadeOf(array, number) {
  const peak = Math.max(-array.statistics.min, array.statistics.max) || 1;
  return Number.isFinite(number) ? Math.round((SHADES * number) / peak) : NaN;
}

function colour(shade, strength) {
  const hue = Number.isNaN(shade) ? "broken" : shade < 0 ? "negative" : "positive";
  const share = Number.isNaN(shade) ? 1 : Math.min(1, Math.abs(shade) / SHADES);
  return `color-mix(in srgb, var(--${hue}) ${strength * share}%, var(--ground))`;
}

/** Each block shows its most extreme element, so that no outlier or NaN is averaged away. */
class HeatMap {
  constructor(quantity) {
    const { array } = quantity;
    const [, , rows, columns] = array.window;
    this.array = array;
    this.block = [rows, columns].map((length) => Math.ceil(length / MOST_BLOCKS));
    const [height, width] = [Math.ceil(rows / this.block[0]), Math.ceil(columns / this.block[1])];
    const extremes = this.extremes();
    const outlines = new Map(); // one path for each shade is far quicker than an element per block
    for (const [square, index] of extremes) {
      const shade = shadeOf(array, numberAt(array, index));
      outlines.set(shade, (outlines.get(shade) ?? "") + square);
    }
    const click = ({ clientX, clientY }) => {
      const box = this.element.getBoundingClientRect();
      const x = Math.floor(((clientX - box.x) / box.width) * width);
      const y = Math.floor(((clientY - box.y) / box.height) * height);
      const index = extremes.get(HeatMap.square(clamp(x, 0, width - 1), clamp(y, 0, height - 1)));
      choose({ quantity, index });
    };
    this.marks = svg("path", { class: "marks" });
    this.element = svg(
      "svg",
      {
        class: "heat",
        viewBox: `0 0 ${width} ${height}`,
        preserveAspectRatio: "none",
        width: Math.min(56, 12 * width),
        height: Math.min(100, 20 * height),
        click,
      },
      ...[...outlines].map(([shade, d]) =>
        svg("path", { d, style: `fill: ${colour(shade, 100)}` }),
      ),
      this.marks,
    );
  }

  static square(x, y) {
    return `M${x},${y}h1v1h-1z`;
  }

  squareOf(index) {
    const [top, left] = this.array.window;
    const row = Math.floor(index / widthOf(this.array)) - top;
    const column = (index % widthOf(this.array)) - left;
    return HeatMap.square(Math.floor(column / this.block[1]), Math.floor(row / this.block[0]));
  }

  /** For each block's square, the index of its most extreme element. */
  extremes() {
    const { array } = this;
    const [top, left, rows, columns] = array.window;
    const size = (index) => Math.abs(numberAt(array, index));
    const extremes = new Map();
    for (const row of range(top, rows)) {
      for (const index of range(row * widthOf(array) + left, columns)) {
        const square = this.squareOf(index);
        const best = extremes.get(square);
        const wins = best === undefined || size(index) > size(best) || Number.isNaN(size(index));
        if (wins) extremes.set(square, index);
      }
    }
    return extremes;
  }

  mark(indices) {
    const squares = new Set([...indices].map((index) => this.squareOf(index)));
    this.marks.setAttribute("d", [...squares].join(""));
  }
}
