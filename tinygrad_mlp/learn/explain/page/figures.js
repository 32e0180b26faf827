// An array as a table of numbers. A large one scrolls, and only the cells in view exist.

const CELL = { width: 78, height: 20 }; // of a table that scrolls, as in style.css
const SCROLLBAR = 12;

let figures = []; // those on show

class Figure {
  constructor(quantity, remark) {
    const { array, name } = quantity;
    const [top, left, rows, columns] = array.window;
    Object.assign(this, { quantity, array, top, left, marked: new Set() });
    const room = byId("detail").clientWidth;
    const fitting = Math.max(2, Math.floor((room - 130) / CELL.width));
    this.rows = rows <= 6 ? rows : 5;
    this.columns = Math.min(columns <= 6 ? columns : rows === 1 ? 6 : 3, fitting);
    this.scrolls = this.rows * this.columns < sizeOf(array.shape);
    this.map = this.scrolls && new HeatMap(quantity);
    this.table = html("table", {});
    this.pane = this.drawPane();
    const facts = Object.entries(array.statistics).map(([key, text]) => `${key} ${text}`);
    this.element = html(
      "figure",
      { class: quantity.isGradient ? "gradient" : "value", "data-name": name },
      html("figcaption", {}, code(name), array.shape.length && shapeText(array.shape), remark),
      rows * columns ? html("div", {}, this.pane, this.map?.element) : "no elements",
      this.scrolls && html("p", { class: "facts" }, ...facts.map((fact) => html("span", {}, fact))),
      !isWhole(array) && html("p", { class: "window" }, windowText(array)),
      ...flawLinks(quantity),
    );
    figures.push(this);
  }

  /** The table sticks in place, while an empty sheet as large as the array scrolls behind it. */
  drawPane() {
    const keydown = (event) => this.onKey(event);
    const attributes = { tabindex: 0, role: "group", "aria-label": this.quantity.name, keydown };
    if (!this.scrolls) return html("div", { ...attributes, class: "cells" }, this.table);
    const [, , rows, columns] = this.array.window;
    const lastRow = unravel(sizeOf(this.array.shape) - 1, this.array.shape)
      .slice(0, -1)
      .join(",");
    const heading = lastRow ? 8 * lastRow.length + 8 : 0;
    const size = (height, width, spare) =>
      `width: ${heading + width * CELL.width + spare}px; ` +
      `height: ${(height + 1) * CELL.height + spare}px`;
    this.table.style.cssText = size(this.rows, this.columns, 0);
    const style = size(this.rows, this.columns, SCROLLBAR);
    return html(
      "div",
      { ...attributes, class: "cells scrolls", style, scroll: () => this.onScroll() },
      html("div", { style: size(rows, columns, 0) }, this.table),
    );
  }

  drawTable() {
    const { array, quantity } = this;
    const columns = range(this.left, this.columns);
    const cell = (index) => {
      const isChosen = chosen?.quantity === quantity && chosen.index === index;
      const attributes = {
        class: isChosen ? "chosen" : this.marked.has(index) ? "source" : "",
        style: `background: ${colour(shadeOf(array, numberAt(array, index)), 40)}`,
        title: elementText({ quantity, index }),
        click: () => choose({ quantity, index }),
      };
      return html("td", attributes, textAt(array, index));
    };
    const hasRowHeadings = array.shape.length > (this.scrolls ? 1 : 2);
    const row = (at) => {
      const start = at * widthOf(array);
      const heading = html("th", {}, unravel(start, array.shape).slice(0, -1).join(","));
      return html("tr", {}, hasRowHeadings && heading, ...columns.map((k) => cell(start + k)));
    };
    const headings = columns.map((k) => html("th", { scope: "col" }, `${k}`));
    fill(this.table, {}, [
      this.scrolls && html("tr", {}, hasRowHeadings && html("th", {}), ...headings),
      ...range(this.top, this.rows).map(row),
    ]);
  }

  /** How far the pane scrolls for one row, and for one column. */
  pitch() {
    const { pane } = this;
    const [, , rows, columns] = this.array.window;
    return [
      (pane.scrollHeight - pane.clientHeight) / (rows - this.rows) || Infinity,
      (pane.scrollWidth - pane.clientWidth) / (columns - this.columns) || Infinity,
    ];
  }

  onScroll() {
    const [down, across] = this.pitch();
    const top = this.array.window[0] + Math.round(this.pane.scrollTop / down);
    const left = this.array.window[1] + Math.round(this.pane.scrollLeft / across);
    if (top === this.top && left === this.left) return;
    Object.assign(this, { top, left }).drawTable();
  }

  /** Scroll no further than it takes to see `index`, or to come as near as the window allows. */
  reveal(index) {
    const [top, left, rows, columns] = this.array.window;
    const row = clamp(Math.floor(index / widthOf(this.array)), top, top + rows - 1);
    const column = clamp(index % widthOf(this.array), left, left + columns - 1);
    this.top = clamp(this.top, row - this.rows + 1, row);
    this.left = clamp(this.left, column - this.columns + 1, column);
    const [down, across] = this.pitch();
    this.pane.scrollTo((this.left - left) * across || 0, (this.top - top) * down || 0);
  }

  /** Outline the `sources` of the chosen element that lie in this array. */
  update(sources) {
    const own = [chosen, ...sources].filter((element) => element?.quantity === this.quantity);
    this.marked = new Set(own.map((element) => element.index));
    if (this.scrolls) {
      if (own.length) this.reveal(own[0].index);
      this.map.mark(this.marked);
    }
    this.drawTable();
  }

  onKey(event) {
    const { quantity, array } = this;
    const width = widthOf(array);
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -width, ArrowDown: width };
    const move = { ...moves, PageUp: -5 * width, PageDown: 5 * width }[event.key];
    const isMine = chosen?.quantity === quantity;
    const from = isMine ? chosen.index : this.top * width + this.left;
    if (event.key === "Escape") byId("detail").focus({ preventScroll: true });
    else if (event.key === "Enter") choose({ quantity, index: from });
    else if (!move || sizeOf(array.shape) === 1 || hasModifier(event)) return;
    else if (!isMine) choose({ quantity, index: from });
    else if (from + move >= 0 && from + move < sizeOf(array.shape)) {
      choose({ quantity, index: from + move });
    }
    event.preventDefault();
  }
}

function windowText(array) {
  const [top, left, rows, columns] = array.window;
  const first = top * widthOf(array) + left;
  const last = first + (rows - 1) * widthOf(array) + columns - 1;
  return `To stay under ${mostBytes / 1e6} MB, this page keeps only a window: from
    [${placeText(array, first)}] to [${placeText(array, last)}].`;
}
