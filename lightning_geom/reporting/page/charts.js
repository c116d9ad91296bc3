"use strict";
// Draws traces with Bokeh. Each chart is created once and then only gets new data, which keeps the slider fast.
//
// A trace is a line, a set of dots or both. It has:
//   x, y, colour
//   run, key               whose it is, and what stays the same when the chart is redrawn
//   describe(index)        the tooltip of a point
//   width, dash, opacity   the style of the line; without a width there is no line
//   size, marker, isHollow the style of the dots; without a size there are no dots
//   errors                 optionally, each point's standard error, for a band of two of them
//   isNumbered             whether the run's number is written at its end
//   colours, rings         optionally, each dot's own colour, and whether it has a black ring

const LINE_STYLE = ["line_color", "line_width", "line_alpha", "line_dash"];
const DOT_STYLE = ["size", "marker", "fill_color", "fill_alpha", "line_color", "line_alpha"];
// The chart in each container element.
const charts = new Map();
Bokeh.logger.set_level("warn");

// Bokeh would read $$ in a user's name as a formula.
const plainText = (text) => new Bokeh.PlainText({ text });
// Return glyph options that read each of these properties from the column of the same name.
const fromColumns = (names) => Object.fromEntries(names.map((name) => [name, { field: name }]));
const rowsToColumns = (rows, names) => Object.fromEntries(names.map((name) => [name, rows.map((row) => row[name])]));

// Return the columns of Bokeh's data source for the traces' lines.
function lineData(traces) {
  const rows = traces.filter(({ width }) => width).map(({ x, y, name = "", colour, width, dash = [], opacity = 1 }) =>
    ({ x, y, name, line_color: colour, line_width: width, line_alpha: opacity, line_dash: dash }));
  return rowsToColumns(rows, ["x", "y", "name", ...LINE_STYLE]);
}

// Return the columns of Bokeh's data source for the traces' dots.
function dotData(traces) {
  const rows = traces.filter(({ size }) => size).flatMap(({ x, y, size, marker = "circle", colour, colours, rings, isHollow, opacity = 1 }) =>
    x.map((_, index) => ({
      x: x[index],
      y: y[index],
      size,
      marker,
      fill_color: colours?.[index] ?? colour,
      fill_alpha: isHollow ? 0 : opacity,
      line_color: rings ? "#000" : colour,
      line_alpha: rings && !rings[index] ? 0 : opacity,
    })));
  return rowsToColumns(rows, ["x", "y", ...DOT_STYLE]);
}

// Return the columns of Bokeh's data source for the traces' error bands.
function bandData(traces) {
  const rows = traces.filter(({ errors }) => errors).map(({ x, y, errors, colour }) => {
    const outline = bandOutline(x, y, errors);
    return { x: outline.map((corner) => corner[0]), y: outline.map((corner) => corner[1]), fill_color: colour };
  });
  return rowsToColumns(rows, ["x", "y", "fill_color"]);
}

// Return the columns of Bokeh's data source for the runs' numbers, each at its trace's last point.
function numberData(traces) {
  const rows = traces.filter(({ isNumbered }) => isNumbered).map(({ x, y, run }) => {
    const last = y.findLastIndex(Number.isFinite);
    return { x: x[last] ?? NaN, y: y[last] ?? NaN, text: String(run.number), text_color: run.colour };
  });
  return rowsToColumns(rows, ["x", "y", "text", "text_color"]);
}

// Create an empty chart in place of the container's present one. `options` go to Bokeh's figure.
function createChart(container, options) {
  const figure = Bokeh.Plotting.figure({ tools: [], toolbar_location: null, sizing_mode: "stretch_both", outline_line_color: "#ddd", ...options });
  const lines = new Bokeh.ColumnDataSource({ data: lineData([]) });
  const dots = new Bokeh.ColumnDataSource({ data: dotData([]) });
  const bands = new Bokeh.ColumnDataSource({ data: bandData([]) });
  const numbers = new Bokeh.ColumnDataSource({ data: numberData([]) });
  figure.patches({ field: "x" }, { field: "y" }, { source: bands, ...fromColumns(["fill_color"]), fill_alpha: 0.13, line_color: null });
  figure.text({ field: "x" }, { field: "y" }, { field: "text" },
    { source: numbers, ...fromColumns(["text_color"]), x_offset: 5, text_baseline: "middle", text_font_size: "11px", text_font_style: "bold" });
  figure.multi_line({ field: "x" }, { field: "y" }, { source: lines, ...fromColumns(LINE_STYLE) });
  figure.scatter({ field: "x" }, { field: "y" }, { source: dots, ...fromColumns(DOT_STYLE) });
  for (const grid of [...figure.xgrids, ...figure.ygrids]) grid.grid_line_color = "#eee";
  for (const axis of [...figure.xaxes, ...figure.yaxes]) {
    axis.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, major_tick_out: 0,
      axis_label_text_font_style: "normal", axis_label_text_font: "system-ui", major_label_text_font: "system-ui" });
  }
  const chart = { figure, container, lines, dots, bands, numbers, traces: [], pointed: charts.get(container)?.pointed };
  charts.get(container)?.drawn.then((view) => view.remove());
  charts.set(container, chart);
  container.replaceChildren();
  addTools(chart);
  // Showing waits until the caller has set the traces, so that the chart is laid out only once.
  chart.drawn = Promise.resolve().then(async () => {
    chart.view = await Bokeh.Plotting.show(figure, container);
    await chart.view.ready;
    return chart.view;
  });
  return chart;
}

function setTraces(chart, traces) {
  chart.traces = traces;
  chart.lines.data = lineData(traces);
  chart.dots.data = dotData(traces);
  chart.bands.data = bandData(traces);
  chart.numbers.data = numberData(traces);
  refreshTooltip(chart);
}

// Show a chart's section with its title and what it shows, or hide it if `title` is empty.
function setHeading(container, title, shows = "") {
  const section = container.parentElement;
  section.hidden = !title;
  section.querySelector("h3").textContent = title;
  section.querySelector(".shows").textContent = shows;
}

// Set the ranges that the whole chart needs. A zoom stays for as long as those do, as when the slider moves.
function setWholeRanges(chart, x, y) {
  if (String(chart.wholeRanges) === String([x, y])) return;
  chart.wholeRanges = [x, y];
  resetZoom(chart);
}

// Return an axis range with a margin of 5% on each side. It is never empty, even for one value or none.
function paddedRange(low, high) {
  const margin = 0.05 * (high - low || Math.abs(high) || 1);
  return Number.isFinite(margin) ? [low - margin, high + margin] : [0, 1];
}

// Return labels by position for ticks at 1, 2, 5, 10, 20 and so on, or undefined where Bokeh's own ticks will do.
// Over one to three decades, those leave most of a log axis without labels.
function logTickLabels(low, high) {
  const firstDecade = Math.floor(Math.log10(low));
  const candidates = [0, 1, 2, 3, 4].flatMap((decade) => [1, 2, 5].map((digit) => Number(`${digit}e${firstDecade + decade}`)));
  const ticks = candidates.filter((tick) => low <= tick && tick <= high);
  const areUseful = ticks.length >= 3 && high < 3000 * low;
  return areUseful ? new Map(ticks.map((tick) => [tick, formatNumber(tick, 1)])) : undefined;
}

// Update an axis. The title and the ticks are set only if they change, because that lays out the chart again.
function updateAxis(axis, grid, { title = "", tickLabels, tickRotation = "horizontal" }) {
  if ((axis.axis_label?.text ?? "") !== title) axis.axis_label = title ? plainText(title) : null;
  if (!tickLabels) return;
  const ticks = [...tickLabels.keys()];
  const labels = [...axis.major_label_overrides.values()].map(({ text }) => text);
  if (String([axis.ticker.ticks, labels]) === String([ticks, [...tickLabels.values()]])) return;
  axis.setv({
    ticker: new Bokeh.FixedTicker({ ticks }),
    major_label_orientation: tickRotation,
    major_label_overrides: new Map([...tickLabels].map(([tick, label]) => [tick, plainText(label)])),
  });
  grid.ticker = axis.ticker;
}

// Draw traces on a chart with axes. The options are:
//   x, y            each with a range and optionally a title
//                   x may also have tickLabels, tickRotation and isInteger, and y may have isLog and isHidden
//   verticalLines   the x positions of grey lines
//   onPick(trace, index)   called when a point is clicked
function plotCurves(container, traces, { x, y, verticalLines = [], onPick }) {
  const yTickLabels = y.isLog ? logTickLabels(...y.range) : undefined;
  const yScale = y.isLog ? "log" : "linear";
  // The scale and the kind of ticks are set when a chart is created, so a change of either needs a new chart.
  const axisKinds = String([yScale, Boolean(yTickLabels), Boolean(x.tickLabels)]);
  let chart = charts.get(container);
  if (chart?.axisKinds !== axisKinds) {
    chart = createChart(container, { x_range: x.range, y_range: y.range, y_axis_type: yScale });
    chart.axisKinds = axisKinds;
    chart.figure.xaxes[0].ticker.min_interval = x.isInteger ? 1 : 0;
    chart.figure.xaxes[0].formatter.use_scientific = false;
    chart.figure.yaxes[0].visible = !y.isHidden;
    chart.figure.ygrids[0].visible = !y.isHidden;
  }
  chart.onPick = onPick;
  const { figure } = chart;
  setWholeRanges(chart, x.range, y.range);
  updateAxis(figure.xaxes[0], figure.xgrids[0], x);
  updateAxis(figure.yaxes[0], figure.ygrids[0], { ...y, tickLabels: yTickLabels });
  const verticalTraces = verticalLines.map((position) => ({ x: [position, position], y: y.range, colour: "#999", width: 1 }));
  setTraces(chart, [...verticalTraces, ...traces]);
}

// Draw traces of dots on a chart without axes, with room for all of `points`, an x and a y array, at equal scales.
function plotMap(container, traces, points, onPick) {
  const [x, y] = points.map((values) => extent(values));
  const aspect = container.clientWidth / container.clientHeight;
  const halfHeight = 0.55 * Math.max((x.high - x.low) / aspect, y.high - y.low) || 1;
  const around = ({ low, high }, half) => [(low + high) / 2 - half, (low + high) / 2 + half];
  const ranges = [around(x, halfHeight * aspect), around(y, halfHeight)];
  const chart = charts.get(container) ?? createChart(container, { x_axis_type: null, y_axis_type: null, x_range: ranges[0], y_range: ranges[1] });
  setWholeRanges(chart, ...ranges);
  chart.onPick = onPick;
  setTraces(chart, traces);
}

const allDrawn = () => Promise.all([...charts.values()].map((chart) => chart.drawn));
