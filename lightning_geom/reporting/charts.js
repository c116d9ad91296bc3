"use strict";
// Draws traces with Bokeh. Each chart is made once and then only gets new data, which keeps the slider quick.
//
// A trace has x, y, a colour and describe(k), the text for hovering over point k. Its style is width, dash, opacity,
// and the size of its dots, which may have their own colours and rings.

const HOVER_PIXELS = 24;
const charts = new Map();
Bokeh.logger.set_level("warn");

// Bokeh would read $$ in a user's name as a formula.
const plain = (text) => new Bokeh.PlainText({ text });
const fields = (names) => Object.fromEntries(names.map((name) => [name, { field: name }]));
const LINE_STYLE = ["line_color", "line_width", "line_alpha", "line_dash"];
const DOT_STYLE = ["size", "fill_color", "fill_alpha", "line_color", "line_alpha"];

const columns = (rows, names) => Object.fromEntries(names.map((name) => [name, rows.map((row) => row[name])]));

function lineData(traces) {
  const rows = traces.filter(({ width }) => width).map(({ x, y, name = "", colour, width, dash = [], opacity = 1 }) =>
    ({ x, y, name, line_color: colour, line_width: width, line_alpha: opacity, line_dash: dash }));
  return columns(rows, ["x", "y", "name", ...LINE_STYLE]);
}

function dotData(traces) {
  const rows = traces.filter(({ size }) => size).flatMap(({ x, y, size, colour, colours, rings, isHollow, opacity = 1 }) =>
    x.map((_, k) => ({
      x: x[k], y: y[k], size,
      fill_color: colours?.[k] ?? colour, fill_alpha: isHollow ? 0 : opacity,
      line_color: rings ? "#000" : colour, line_alpha: rings && !rings[k] ? 0 : opacity,
    })));
  return columns(rows, ["x", "y", ...DOT_STYLE]);
}

// Bokeh's own hover lists every point under the pointer, which on a long curve is dozens.
function pointAt(chart, { sx, sy }) {
  const { x_scale: across, y_scale: up } = chart.view.frame;
  let found = null, least = HOVER_PIXELS;
  for (const trace of chart.traces) {
    trace.x.forEach((x, k) => {
      const distance = Math.hypot(across.compute(x) - sx, up.compute(trace.y[k]) - sy);
      if (distance > least || Number.isNaN(distance)) return;
      least = distance;
      found = { x, text: trace.describe(k) };
    });
  }
  return found;
}

function follow(chart, target) {
  const tip = element("div", { className: "tip", hidden: true });
  target.append(tip);
  const show = (event) => {
    const point = pointAt(chart, event), side = event.sx > target.clientWidth / 2 ? "right" : "left";
    tip.hidden = !point?.text;
    tip.textContent = point?.text ?? "";
    tip.style = `${side}: ${10 + (side === "left" ? event.sx : target.clientWidth - event.sx)}px; top: ${event.sy + 12}px`;
    return point;
  };
  chart.figure.on_event("mousemove", show);
  chart.figure.on_event("mouseleave", () => { tip.hidden = true; });
  chart.figure.on_event("tap", (event) => {
    const point = show(event);
    if (point) chart.onPick?.(point.x);
  });
}

function newChart(target, options) {
  const figure = Bokeh.Plotting.figure({ tools: [], toolbar_location: null, sizing_mode: "stretch_both", outline_line_color: "#ddd", ...options });
  const lines = new Bokeh.ColumnDataSource({ data: lineData([]) }), dots = new Bokeh.ColumnDataSource({ data: dotData([]) });
  figure.multi_line({ field: "x" }, { field: "y" }, { source: lines, ...fields(LINE_STYLE) });
  figure.scatter({ field: "x" }, { field: "y" }, { source: dots, ...fields(DOT_STYLE) });
  for (const grid of [...figure.xgrids, ...figure.ygrids]) grid.grid_line_color = "#eee";
  for (const axis of [...figure.xaxes, ...figure.yaxes]) {
    axis.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, major_tick_out: 0,
      axis_label_text_font_style: "normal", axis_label_text_font: "system-ui", major_label_text_font: "system-ui" });
  }
  const chart = { figure, lines, dots, traces: [] };
  charts.get(target)?.drawn.then((view) => view.remove());
  charts.set(target, chart);
  target.replaceChildren();
  // Shown once the caller has filled it, so that it is laid out only once.
  chart.drawn = Promise.resolve().then(async () => {
    chart.view = await Bokeh.Plotting.show(figure, target);
    follow(chart, target);
    await chart.view.ready;
    return chart.view;
  });
  return chart;
}

function fill(chart, traces) {
  chart.traces = traces;
  chart.lines.data = lineData(traces);
  chart.dots.data = dotData(traces);
}

function padded(low, high) {
  const margin = 0.05 * (high - low || Math.abs(high) || 1);
  return Number.isFinite(margin) ? [low - margin, high + margin] : [0, 1];
}

// Over one to three decades, Bokeh's own ticks leave most of a log axis bare.
function logTicks(low, high) {
  const decade = Math.floor(Math.log10(low));
  const ticks = [0, 1, 2, 3, 4].flatMap((k) => [1, 2, 5].map((digit) => Number(`${digit}e${decade + k}`))).filter((at) => low <= at && at <= high);
  return ticks.length >= 3 && high < 3000 * low ? new Map(ticks.map((at) => [at, number(at, 1)])) : undefined;
}

function setAxis(axis, grid, range, { range: [start, end], title = "", names, tilt = "horizontal" }) {
  range.setv({ start, end });
  if ((axis.axis_label?.text ?? "") !== title) axis.axis_label = title ? plain(title) : null;
  if (names && String(axis.ticker.ticks) !== String([...names.keys()])) {
    axis.setv({ ticker: new Bokeh.FixedTicker({ ticks: [...names.keys()] }), major_label_orientation: tilt,
      major_label_overrides: new Map([...names].map(([at, name]) => [at, plain(name)])) });
    grid.ticker = axis.ticker;
  }
}

// An axis has a range, and may have a title and tilted names for its ticks. `x` may hold whole numbers only, and `y` may
// be hidden or logarithmic. `marks` are upright lines.
function plotCurves(target, traces, { x, y, marks = [], onPick }) {
  const names = y.isLog ? logTicks(...y.range) : undefined, type = y.isLog ? "log" : "linear", kind = `${type} ${Boolean(names)}`;
  if (charts.get(target)?.kind !== kind) {
    const made = Object.assign(newChart(target, { x_range: x.range, y_range: y.range, y_axis_type: type }), { kind });
    made.figure.xaxes[0].ticker.min_interval = x.isWhole ? 1 : 0;
    made.figure.xaxes[0].formatter.use_scientific = false;
    made.figure.yaxes[0].visible = made.figure.ygrids[0].visible = !y.isHidden;
  }
  const chart = Object.assign(charts.get(target), { onPick }), { figure } = chart;
  setAxis(figure.xaxes[0], figure.xgrids[0], figure.x_range, x);
  setAxis(figure.yaxes[0], figure.ygrids[0], figure.y_range, { ...y, names });
  const uprights = marks.map((at) => ({ x: [at, at], y: y.range, colour: "#999", width: 1, describe: () => "" }));
  fill(chart, [...uprights, ...traces]);
}

function plotMap(target, trace) {
  fill(charts.get(target) ?? newChart(target, { x_axis_type: null, y_axis_type: null, match_aspect: true }), [trace]);
}

const allDrawn = () => Promise.all([...charts.values()].map((chart) => chart.drawn));
