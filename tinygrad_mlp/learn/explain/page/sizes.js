// The chart of the size of each weight's gradient, on a logarithmic scale.

const MOST_ROWS = 4; // more weights than this are drawn as columns

function drawSizes() {
  const exponents = weights.map((weight) => weight.exponent).filter((e) => e !== null);
  const low = Math.floor(Math.min(...exponents) - 0.5);
  const high = Math.ceil(Math.max(...exponents));
  const few = weights.length <= MOST_ROWS;
  for (const weight of weights) {
    const { vertex, exponent, size } = weight;
    const broken = exponent === null && size !== "0";
    const length = exponent === null ? Number(broken) : (exponent - low) / (high - low);
    weight.bar = html(
      "button",
      {
        class: broken ? "bar broken" : "bar",
        title: `${vertex.name}: ${size}`,
        click: () => go(vertex.sharesAt.at(-1)),
      },
      html("span", { style: `${few ? "width" : "height"}: ${100 * length}%` }),
    );
  }
  const bars = weights.map((weight) => weight.bar);
  const ticks = exponents.length ? [high, low].map((e) => html("span", {}, `1e${e}`)) : [];
  const rows = () =>
    weights.flatMap(({ vertex, bar, size }) => [code(vertex.name), bar, code(size)]);
  const columns = () => [
    html(
      "div",
      { class: "chart" },
      html("div", { class: "scale" }, ...ticks),
      html("div", { class: "bars" }, ...bars),
    ),
    html("div", { class: "ends" }, ...[0, -1].map((k) => code(weights.at(k).vertex.name))),
  ];
  fill(byId("sizes"), {}, [
    html("h2", {}, "Size of each gradient ", html("span", {}, "root mean square, log scale")),
    ...(few ? [html("div", { class: "rows" }, ...rows())] : columns()),
    trend && html("p", {}, trend),
  ]);
  oneTabStop(bars);
}

function updateSizes(step) {
  for (const { vertex, bar } of weights.filter((weight) => weight.bar)) {
    setClasses(bar, { reached: isComplete(vertex), current: step.vertex.inputs.includes(vertex) });
  }
}
