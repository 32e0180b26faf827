// NaN and infinity: where each begins, and how far it spreads.

const worstFlaw = (quantity) => quantity.array.flaws[0]; // NaN is listed before inf

/** Whether `quantity` has a flaw that it did not get from the arrays that it was made of. */
function beginsIn(quantity) {
  const flaw = worstFlaw(quantity);
  if (!flaw) return false;
  const step = steps[quantity.madeAt];
  const sources = [...(step?.working.reads ?? []), ...(step?.addition?.reads.slice(0, 1) ?? [])];
  return !sources.some((source) => [flaw.kind, "NaN"].includes(worstFlaw(source)?.kind));
}

/** What a box of the graph says about its value, and about its gradient. */
function flawBadges(vertex) {
  const badge = (kind, quantity, begins) => {
    const text = `${worstFlaw(quantity).kind} in the ${kind}${begins ? " starts here" : ""}`;
    return html("span", { class: `flaw ${kind}${begins ? " begins" : ""}` }, text);
  };
  const { value, grad, sharesAt } = vertex;
  const beginsInShare = sharesAt.some((at) => beginsIn(steps[at].result));
  return [
    worstFlaw(value) && badge("value", value, beginsIn(value)),
    grad && worstFlaw(grad) && badge("gradient", grad, beginsInShare),
  ];
}

/** Under an array, as in "3 NaN, the first at [77, 2]". */
function flawLinks(quantity) {
  if (sizeOf(quantity.array.shape) === 1) return [];
  return quantity.array.flaws.map(({ kind, count, first }) => {
    const where = `${count > 1 ? ", the first" : ""} at [${placeText(quantity.array, first)}]`;
    const button = link(() => choose({ quantity, index: first }), `${count} ${kind}${where}`);
    return html("p", { class: "flaw" }, button);
  });
}

/** The first NaN of the whole pass. Infinity may be a mask, and is news only if it does harm. */
function drawFirstFlaw() {
  const inOrder = steps.flatMap((step) => [...step.working.reads, step.result]);
  const firstWith = (kind) => inOrder.find((quantity) => worstFlaw(quantity)?.kind === kind);
  const outcomes = [steps[seed].vertex.value, ...steps.slice(seed).map((step) => step.result)];
  const doesHarm = outcomes.some(worstFlaw);
  const quantity = firstWith("NaN") ?? (doesHarm && firstWith("inf"));
  if (!quantity) return;
  const { kind, first: index } = worstFlaw(quantity);
  const at = firstSeenAt(quantity);
  fill(byId("first-flaw"), {}, [
    quantity.madeAt === undefined ? `${kind} comes in with ` : `${kind} first appears in `,
    link(() => go(at, { quantity, index }), code(elementText({ quantity, index }))),
    `, at step ${at + 1}.`,
  ]);
}
