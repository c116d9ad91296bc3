"use strict";
// The overview's small curves are plain SVG, so that the first screen does not wait for Bokeh to load.

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// Undefined values leave gaps. Each stretch begins with a dot, so that a lone value shows.
function curvePath({ run, steps, values }, across, up) {
  const parts = steps.map((step, k) => {
    const point = `${share(step, across)},${1 - share(values[k], up)}`;
    return !Number.isFinite(values[k]) ? "" : Number.isFinite(values[k - 1]) ? `L${point}` : `M${point}h0`;
  });
  return shape("path", { d: parts.join(""), stroke: run.colour, "stroke-width": steps.length > 1 ? 2 : 6 });
}

function nearest({ steps }, step) {
  return steps.reduce((best, each, k) => (Math.abs(each - step) < Math.abs(steps[best] - step) ? k : best), 0);
}

function fillCard(card, name) {
  const curves = shownRuns().filter((run) => own(run.overview.curves, name))
    .map((run) => ({ run, steps: run.overview.steps, values: floats(run.overview.curves[name]) }));
  const across = extent(curves.flatMap(({ steps }) => steps)), up = extent(curves.flatMap(({ values }) => [...values]));
  const [, chart, summary] = card.children, picture = shape("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" });
  picture.append(...curves.map((curve) => curvePath(curve, across, up)));
  const label = (value, text) => element("small", {}, Number.isFinite(value) ? text : "");
  chart.replaceChildren(picture, ...[up.high, up.low].map((value) => label(value, number(value, 3))),
    ...[across.low, across.high].map((step) => label(step, step)));

  const say = (text, { run }) => element("span", { style: curves.length > 1 ? `color:${run.colour}` : "" }, `${text} `);
  const showEnds = () => summary.replaceChildren(...curves.slice(0, 3).map((curve) => {
    const ends = (curve.values.length > 1 ? [curve.values[0], curve.values.at(-1)] : [...curve.values]).map((value) => number(value, 3));
    return say(ends.join(" → "), curve);
  }), ["dead_units", "outlier_ratio"].includes(name) ? "worst layer" : "");
  picture.onpointermove = ({ clientX }) => {
    const box = picture.getBoundingClientRect(), step = across.low + ((clientX - box.left) / box.width) * (across.high - across.low);
    summary.replaceChildren(...curves.map((curve) => {
      const k = nearest(curve, step);
      return say(`${curve.steps[k]}: ${number(curve.values[k], 4)}`, curve);
    }));
  };
  picture.onpointerleave = showEnds;
  showEnds();
}

function drawOverview() {
  for (const card of $("overview").children) fillCard(card, card.firstChild.textContent);
}

$("overview").append(...[...new Set(data.runs.flatMap((run) => Object.keys(run.overview.curves)))].map((name) =>
  element("section", { title: own(data.readings, name) ?? "" },
    element("h3", {}, name), element("div", { className: "curve" }), element("div", { className: "quiet" }))));
drawOverview();
requestAnimationFrame(() => performance.mark("overview"));
