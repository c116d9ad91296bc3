"use strict";
// Draws the overview: a card with a small curve for each quantity. It uses plain SVG, so it need not wait for Bokeh.

const DIRECTIONS = { higher: "Higher is better.", lower: "Lower is better." };

function svgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Return a curve as an SVG path in the unit square, with gaps at undefined values.
function curvePath({ run, steps, values }, xExtent, yExtent) {
  const commands = steps.map((step, index) => {
    if (!Number.isFinite(values[index])) return "";
    const point = `${fractionOf(step, xExtent)},${1 - fractionOf(values[index], yExtent)}`;
    // "h0" draws a dot, so that a value between two gaps is visible.
    return Number.isFinite(values[index - 1]) ? `L${point}` : `M${point}h0`;
  });
  return svgElement("path", { d: commands.join(""), stroke: run.colour, "stroke-width": steps.length > 1 ? 2 : 6 });
}

function nearestIndex(steps, step) {
  let nearest = 0;
  steps.forEach((candidate, index) => {
    if (Math.abs(candidate - step) < Math.abs(steps[nearest] - step)) nearest = index;
  });
  return nearest;
}

// Return a band of two standard errors around a curve, as an SVG path in the unit square.
function bandPath({ run, steps, values, errors }, xExtent, yExtent) {
  const outline = bandOutline(steps, values, errors).map(([x, y]) => `${fractionOf(x, xExtent)},${1 - fractionOf(y, yExtent)}`);
  return svgElement("path", { class: "band", style: `fill:${run.colour}`, d: outline.length ? `M${outline.join("L")}Z` : "" });
}

// Return the name under which the explorer has a quantity of the overview.
const exploredAs = (quantity) => lookUp(data.scores, quantity) ?? quantity;

function cardCurves(quantity) {
  return shownRuns().filter((run) => lookUp(run.overview.curves, quantity)).map((run) => {
    const errors = lookUp(run.overview.errors, quantity);
    const values = decodeFloats(run.overview.curves[quantity]);
    return { run, steps: run.overview.steps, values, errors: errors && decodeFloats(errors) };
  });
}

// Return where a card's quantity is read.
function cardPlace(quantity, curves) {
  if (lookUp(data.scores, quantity)) return "";
  if (data.atTheirLargest.includes(quantity)) return " at the layer with the most";
  const layers = unique(curves.map(({ run }) => run.features));
  return layers.length === 1 && unique(curves.map(({ run }) => run.family)).length === 1 ? ` at ${lookUp(Object.fromEntries(data.layers), layers[0]) ?? layers[0]}` : " at each run's features";
}

// Return the curve whose last value is alone the highest among runs that can be ranked, or undefined.
function bestCurve(curves) {
  const rivals = curves.filter(({ run }) => run.isRanked);
  const { high } = extent(rivals.map(({ values }) => values.at(-1)));
  const best = rivals.filter(({ values }) => values.at(-1) === high);
  return rivals.length > 1 && best.length === 1 ? best[0] : undefined;
}

// Draw one quantity's curves. The line below them has every run's last value, or the one under the pointer.
function drawCard(card) {
  const { quantity } = card.dataset;
  const [, place, chart, key, numbers, remark] = card.children;
  const curves = cardCurves(quantity);
  const { better } = data.explanations[exploredAs(quantity)];
  const isOfThePaper = data.paper.includes(quantity);
  const banded = showsDetail() && (better === "higher" || isOfThePaper) ? curves.filter(({ errors }) => errors) : [];
  // A run by itself is explained. Of several, a chart has room only for what they are all held against.
  const own = curves.filter(({ run }) => !run.isProbe).map(({ run }) => run);
  const explained = own.length === 1 ? own[0].overview : undefined;
  const levels = explained?.levels[quantity] ?? distinctLevels(curves.map(({ run }) => lookUp(run.quantities, exploredAs(quantity))?.level));
  const xExtent = extent(curves.flatMap(({ steps }) => steps));
  // A score's band is narrow. The others can be wider than all that their curve does.
  const edges = (isOfThePaper ? banded : []).flatMap(({ values, errors }) => bandEdges(values, errors).flat());
  const yExtent = extent([...edges, ...levels.map(({ value }) => value), ...curves.flatMap(({ values }) => [...values])]);
  card.hidden = !curves.length;

  const svg = svgElement("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" });
  svg.append(...curves.map((curve) => curvePath(curve, xExtent, yExtent)));
  svg.append(...banded.map((curve) => bandPath(curve, xExtent, yExtent)));
  svg.append(...levels.map(({ value, is_fixed: isFixed }) => svgElement("path", { class: isFixed ? "level" : "level earlier", d: `M0,${1 - fractionOf(value, yExtent)}h1` })));
  key.replaceChildren(...levels.map((level) => htmlElement("span", { className: level.is_fixed ? "" : "earlier" }, explained ? level.label : levelText(level))));
  const tickLabel = (value, text) => htmlElement("small", {}, Number.isFinite(value) ? text : "");
  const yDigits = [2, 3].find((digits) => formatNumber(yExtent.high, digits) !== formatNumber(yExtent.low, digits)) ?? 4;
  const yLabels = [yExtent.high, yExtent.low].map((value) => tickLabel(value, formatNumber(value, yDigits)));
  const xLabels = [xExtent.low, xExtent.high].map((step) => tickLabel(step, step));
  chart.replaceChildren(svg, ...yLabels, ...xLabels);

  place.textContent = quantity + cardPlace(quantity, curves);
  remark.textContent = explained ? `${curves.length > 1 ? `Of run ${own[0].number}: ` : ""}${explained.sentences[quantity]}` : `${card.title} ${DIRECTIONS[better] ?? ""}`;
  // At least two digits are shown, since with one, unequal values read alike.
  const valueText = ({ values, errors }, index, digits) => formatMeasured(values.at(index), Math.min(errors?.at(index), Math.abs(values.at(index)) / 10), digits);
  const best = better === "higher" ? bestCurve(curves) : undefined;
  const showLast = () => numbers.replaceChildren(...curves.map((curve) => {
    const first = curves.length === 1 && curve.values.length > 1 && !Number.isNaN(curve.values[0]) ? `${valueText(curve, 0, 3)} → ` : "";
    return htmlElement("span", { className: curve === best ? "best" : "" }, badge(curve.run), first + valueText(curve, -1, 3));
  }));
  svg.onpointermove = ({ clientX }) => {
    const box = svg.getBoundingClientRect();
    const step = xExtent.low + ((clientX - box.left) / box.width) * (xExtent.high - xExtent.low);
    numbers.replaceChildren(...curves.map((curve) => {
      const index = nearestIndex(curve.steps, step);
      return htmlElement("span", {}, badge(curve.run), `${curve.steps[index]}: ${valueText(curve, index, 4)}`);
    }));
  };
  svg.onpointerleave = showLast;
  showLast();
}

const cards = () => $("overview").querySelectorAll("section");

function drawOverview() {
  for (const card of cards()) drawCard(card);
}

const overviewQuantities = unique(data.runs.flatMap((run) => Object.keys(run.overview.curves)));
for (const quantity of unique([...data.paper.filter((name) => overviewQuantities.includes(name)), ...overviewQuantities])) {
  const { title, text } = data.explanations[exploredAs(quantity)];
  const heading = htmlElement("h3", {}, htmlElement("button", { className: "link" }, title));
  const parts = ["curve", "levels", "numbers", "remark"].map((className) => htmlElement("div", { className }));
  const card = htmlElement("section", { title: text }, heading, htmlElement("small", {}), ...parts);
  card.dataset.quantity = quantity;
  $(data.paper.includes(quantity) ? "paper-cards" : "other-cards").append(card);
}
for (const grid of $("overview").querySelectorAll(".grid")) grid.previousElementSibling.hidden = !grid.children.length;
drawOverview();
$("runs").addEventListener("runschange", drawOverview);
// benchmarks/page.py reads this mark.
requestAnimationFrame(() => performance.mark("overview"));
