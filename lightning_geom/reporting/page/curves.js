"use strict";
// Draws the selected quantity by depth and through time.

const STAGE_DASHES = { random: [2, 3], start: [9, 5], latest: [] };
// The style of a control with permuted labels.
const CONTROL_STYLE = { width: 7, opacity: 0.2, size: 0 };
const LEVEL_STYLE = { colour: "#777", width: 1, dash: [1, 3] };
const POOLINGS = { mean: "averaged over positions", first_token: "read at the first token", last_token: "read at the last token" };
const MAX_DOTS_ON_A_LINE = 60;
const PIXELS_PER_LAYER_LABEL = 16;

// Return a trace in the run's colour. `role` tells it from the run's other traces, and charts.js lists what `style` may hold.
function lineTrace(run, role, x, y, label, style = {}) {
  const name = [hasSeveralRuns ? run.name : "", label].filter(Boolean).join(", ");
  const size = x.length > MAX_DOTS_ON_A_LINE ? 0 : hasSeveralRuns ? 6 : 4;
  const trace = { run, key: `${run.number} ${role}`, x, y: Array.from(y), name, colour: run.colour, marker: run.marker, width: 2, size, ...style };
  trace.describe = (index) => {
    const place = trace.places?.[index] ?? formatNumber(x[index], Number.isInteger(x[index]) ? 15 : 3); // A step is shown in full.
    return `${name}\n${place}: ${formatWithMargin(y[index], trace.pointErrors?.[index], 5)}`;
  };
  if (showsDetail() && trace.pointErrors) trace.errors = trace.pointErrors;
  return trace;
}

const measuredRuns = () => shownRuns().filter(selectedTable);
// What the selected quantity is held against at any layer, such as chance.
const fixedLevels = () => distinctLevels(measuredRuns().map((run) => selectedTable(run).level));
const levelTraces = (x) => fixedLevels().map(({ value, label }) => ({ x, y: [value, value], name: label, ...LEVEL_STYLE }));

// Return the y axis of the selected quantity, and update the log scale's checkbox and note.
// The range covers all steps and runs, so that moving the slider moves only the curves.
function valueAxis() {
  const tables = shownRuns().flatMap((run) => [selectedTable(run), controlTable(run)]).filter(Boolean);
  const extents = tables.flatMap((table) => [table.extent, extent(table.random ? decodeFloats(table.random) : [])]);
  extents.push(extent(fixedLevels().map(({ value }) => value)));
  const low = Math.min(...extents.map((each) => each.low));
  const high = Math.max(...extents.map((each) => each.high));
  const lowestPositive = Math.min(...extents.map((each) => each.lowestPositive));
  const canBeLog = high > 0;
  const isLog = canBeLog && $("logarithmic").checked;
  let range = paddedRange(low, high);
  if (isLog) range = paddedRange(Math.log10(lowestPositive), Math.log10(high)).map((exponent) => 10 ** exponent);
  $("logarithmic").disabled = !canBeLog;
  $("left-out").hidden = !(isLog && low <= 0);
  const label = lookUp(data.labels, selectedQuantity());
  return { isLog, range, title: label === "value" ? selectedQuantity() : label };
}

// Return the x axis of the depth chart, with the position of a run's column on it.
// Runs with other layers share no names, even where some are spelt alike, so each is spread from 0 to 1.
function depthAxis() {
  const layers = shownRuns()[0]?.layers ?? [];
  if (unique(shownRuns().map((run) => run.family)).length > 1) {
    return { title: "relative depth, from the input to the last layer", range: [-0.04, 1.06], positionOf: (run, column) => column / Math.max(1, run.layers.length - 1) };
  }
  const stride = Math.ceil((layers.length * PIXELS_PER_LAYER_LABEL) / $("depth").clientWidth);
  const shortNames = new Map(data.layers);
  const tickLabels = new Map(layers.map((name, column) => [column, shortNames.get(name)]).filter(([column]) => column % stride === 0));
  return { tickLabels, tickRotation: 0.96, range: [-0.5, Math.max(1, layers.length) - 0.5], positionOf: (_, column) => column };
}

const poolingOf = (run, column) => lookUp(run.pooled, run.layers[column]);

// Return a run's columns in the stretches that one line may join. The layers inside blocks have lines of their own, since
// one through all would zigzag. A line also ends where the pooling changes, since a step there is not the layer's work.
function stretches(run, isInner) {
  const found = [];
  for (const column of run.layers.keys()) {
    if (run.inner.includes(run.layers[column]) !== isInner) continue;
    if (!found.length || poolingOf(run, column) !== poolingOf(run, found.at(-1)[0])) found.push([]);
    found.at(-1).push(column);
  }
  return found;
}

// Return the traces of a table's row against depth.
function depthTraces(run, axis, role, { row, errors, isInner = false }, label, style) {
  return stretches(run, isInner).map((columns, number, all) => {
    const pick = (values) => values && columns.map((column) => values[column]);
    const places = columns.map((column) => [run.layers[column], POOLINGS[poolingOf(run, column)]].filter(Boolean).join(", "));
    const own = { layers: pick(run.layers), places, pointErrors: pick(errors), isNumbered: style.isNumbered && !isInner && number === all.length - 1 };
    if (columns.length === 1 && !style.size) own.size = 3; // A line of one point would be invisible.
    if (isInner) Object.assign(own, { width: 0.7, size: style.size ? 7 : 0, isHollow: true, pointErrors: null });
    const x = columns.map((column) => axis.positionOf(run, column));
    return lineTrace(run, `${role} ${isInner} ${number}`, x, pick(row), label, { ...style, ...own });
  });
}

// Return a sentence on each way in which the runs' layers were pooled, if a line breaks because of it.
function poolingSentences() {
  return unique(measuredRuns().filter((run) => stretches(run, false).length > 1).map((run) => {
    const shortNames = new Map(data.layers);
    const parts = stretches(run, false).map((columns) => {
      const ends = unique([columns[0], columns.at(-1)]).map((column) => shortNames.get(run.layers[column]));
      return `${ends.join(" to ")}: ${POOLINGS[poolingOf(run, columns[0])] ?? "as it is"}`;
    });
    return `The line breaks where the pooling changes, since values across that do not compare (${parts.join("; ")}).`;
  }));
}

// Return the sentences that explain the line styles among `traces`.
function styleSentences(traces) {
  const meanings = [
    [({ dash }) => dash === STAGE_DASHES.start, "Dashed: the first measurement."],
    [({ dash }) => dash === STAGE_DASHES.random, "Dotted: random weights."],
    [({ width }) => width === CONTROL_STYLE.width, "Thick and pale: permuted labels."],
    [({ errors }) => errors, "Band: two standard errors."],
    [({ dash }) => dash === LEVEL_STYLE.dash, `Grey dots: ${fixedLevels().map(levelText).join("; ")}.`],
    [({ isHollow }) => isHollow, "Hollow points lie inside blocks."],
  ];
  return meanings.filter(([isOfStyle]) => traces.some(isOfStyle)).map(([, sentence]) => sentence);
}

function drawDepthChart() {
  const steps = byRun(measuredRuns(), (run) => `step ${selectedTable(run).steps[selectedRowIndex(selectedTable(run))]}`);
  setHeading($("depth"), isScore(selectedQuantity()) ? "" : `${selectedQuantity()} by depth`, steps ? `At ${steps}` : "Not measured");
  if (isScore(selectedQuantity())) return;
  const axis = depthAxis();
  const faint = { width: 1.5, opacity: shownRuns().length === 1 ? 0.6 : 0.3, size: 0 };
  const traces = levelTraces(axis.range);
  for (const run of measuredRuns()) {
    const [table, control] = [selectedTable(run), controlTable(run)];
    const add = (role, values, label, style) => {
      for (const isInner of role === "control" ? [false] : [false, true]) traces.push(...depthTraces(run, axis, role, { ...values, isInner }, label, style));
    };
    if (showsDetail()) {
      if (table.random) add("random", { row: decodeFloats(table.random) }, "random weights", { ...faint, dash: STAGE_DASHES.random });
      if (table.steps.length > 1) add("start", { row: table.rows[0] }, "start", { ...faint, dash: STAGE_DASHES.start });
      if (control) add("control", { row: control.rows[selectedRowIndex(control)] }, "permuted labels", CONTROL_STYLE);
    }
    const index = selectedRowIndex(table);
    const style = { size: hasSeveralRuns ? 6 : 4, isNumbered: hasSeveralRuns };
    add("chosen", { row: table.rows[index], errors: table.errorRows?.[index] }, `step ${table.steps[index]}`, style);
  }
  $("depth-key").textContent = ["Solid: the chosen step.", ...styleSentences(traces), ...poolingSentences()].join(" ");
  const withLayer = shownRuns().filter((run) => run.layers.includes(selectedLayer(run)));
  plotCurves($("depth"), traces, {
    x: axis,
    y: valueAxis(),
    verticalLines: unique(withLayer.map((run) => axis.positionOf(run, run.layers.indexOf(selectedLayer(run))))),
    onPick: (trace, index) => {
      selectLayer(trace.layers[index], trace.run);
      onSelectionChange();
    },
  });
}

// Return the trace of a table against the step. `columnOf(row)` gives the column to read.
function timeTrace(run, role, table, columnOf, label, style) {
  const columns = table.rows.map(columnOf);
  const pick = (rows) => rows?.map((row, index) => row[columns[index]] ?? NaN);
  const pointErrors = role === "chosen" ? pick(table.errorRows) : null;
  return lineTrace(run, role, table.steps, pick(table.rows), label, { pointErrors, ...style });
}

// Return what the time chart and the values call a run's selected layer.
function layerWords(run) {
  if (isScore(selectedQuantity())) return "the output";
  return $("layer").value === LARGEST ? "the layer with the most at each step" : selectedLayer(run);
}

function drawTimeChart() {
  const x = { title: "step", isInteger: true, range: paddedRange(allSteps[0], allSteps.at(-1)) };
  const traces = levelTraces(x.range);
  const drawn = [];
  for (const run of measuredRuns()) {
    const [table, control] = [selectedTable(run), controlTable(run)];
    if ($("all-layers").checked && !isScore(selectedQuantity())) {
      run.layers.forEach((layer, column) => {
        const opacity = 0.15 + (0.5 * column) / run.layers.length;
        traces.push(timeTrace(run, `layer ${column}`, table, () => column, layer, { opacity, width: 1, size: 0 }));
      });
    }
    const isFixed = $("layer").value !== LARGEST || isScore(selectedQuantity());
    const column = selectedColumn(run, table.rows[0]);
    if (isFixed && column < 0) continue;
    if (control && isFixed && showsDetail()) traces.push(timeTrace(run, "control", control, () => column, "permuted labels", CONTROL_STYLE));
    if (table.random && isFixed && showsDetail()) {
      const random = decodeFloats(table.random)[column];
      traces.push({ x: x.range, y: [random, random], name: "random weights", colour: run.colour, width: 1.5, opacity: 0.6, dash: STAGE_DASHES.random });
    }
    const columnOf = isFixed ? () => column : (row) => largestColumn(run, row);
    traces.push(timeTrace(run, "chosen", table, columnOf, layerWords(run), { width: 2.5, isNumbered: hasSeveralRuns }));
    drawn.push(run);
  }
  const stride = Math.max(1, ...measuredRuns().map((run) => selectedTable(run).stride));
  const thinned = stride > 1 ? [`The page holds one in ${stride} measurements of this quantity.`] : [];
  $("time-key").textContent = [...styleSentences(traces), ...thinned].join(" ");
  setHeading($("time"), `${selectedQuantity()} through time`, drawn.length ? `At ${byRun(drawn, layerWords)}` : "Not measured");
  plotCurves($("time"), traces, {
    x,
    y: valueAxis(),
    verticalLines: [selectedStep()],
    onPick: (trace, index) => {
      $("slider").value = allSteps.indexOf(trace.x[index]);
      onSelectionChange();
    },
  });
}

// Show each run's value for the selected quantity, layer and step.
function showValues() {
  $("step").textContent = selectedStep();
  $("values").replaceChildren(...shownRuns().map((run) => {
    const table = selectedTable(run);
    const index = table && selectedRowIndex(table);
    const column = table ? selectedColumn(run, table.rows[index]) : -1;
    const layer = isScore(selectedQuantity()) ? layerWords(run) : selectedLayer(run);
    if (layer === undefined) return htmlElement("span", {}, badge(run), "has other layers");
    const label = column >= 0 ? `${layer} at step ${table.steps[index]}` : layer;
    const value = column >= 0 ? formatWithMargin(table.rows[index][column], table.errorRows?.[index][column], 3) : "not measured";
    const allDigits = column >= 0 ? formatNumber(table.rows[index][column], 6) : "";
    return htmlElement("span", {}, badge(run), `${label}: `, htmlElement("b", { className: "value", title: allDigits }, value));
  }));
}

// Say why each control that cannot act on these charts cannot.
function showLimits() {
  $("all-layers").disabled = isScore(selectedQuantity());
  const limits = [
    [$("slider").disabled, "There is only one measurement, so the slider has no steps."],
    [$("logarithmic").disabled, "There is no log scale, since no value is above zero."],
    [$("all-layers").disabled, "A score belongs to no layer, so the layer acts only on the charts further down."],
    [shownRuns().some((run) => !selectedLayer(run)), "This layer is of one architecture. To compare all runs, choose each run's features."],
    [!shownRuns().length, "All runs are hidden."],
  ];
  $("limits").firstChild.textContent = limits.filter(([holds]) => holds).map(([, reason]) => reason).join(" ");
}

function drawCurves() {
  showValues();
  drawDepthChart();
  drawTimeChart();
  showLimits();
}
