"use strict";
// Draws the paper's charts for the selected layer: the histograms, and the angles before and after.

// Return the traces that `tracesOf(run, stageName)` gives for each stage of each shown run.
function tracesOfAllStages(tracesOf) {
  const stageNames = (run) => (showsDetail() ? Object.keys(run.stages) : ["latest"]);
  return shownRuns().flatMap((run) => stageNames(run).flatMap((stageName) => tracesOf(run, stageName)));
}

const runsOf = (traces) => unique(traces.map(({ run }) => run));

// Return what the selected layer of these runs is compared with.
function referenceWords(runs) {
  const names = unique(runs.map((run) => lookUp(run.references, lastLayer(run)) ?? "input"));
  return names.length > 1 ? "each run's reference" : (names[0] ?? "input").replace(/^input$/, "the input");
}

// Return the line under a chart's title, which says at which layer and step each style of line is.
function stageWords(traces) {
  const ofStage = (stageName) => traces.filter(({ dash }) => dash === STAGE_DASHES[stageName]);
  const steps = (stageName) => byRun(runsOf(ofStage(stageName)), (run) => `step ${run.stages[stageName].step}`);
  const layers = byRun(runsOf(traces), lastLayer);
  const styles = { latest: `Solid: ${steps("latest")}.`, start: `Dashed: ${steps("start")}.` };
  const present = Object.keys(styles).filter((stageName) => ofStage(stageName).length);
  const others = styleSentences(traces.filter(({ dash }) => dash !== STAGE_DASHES.start));
  return [`At ${layers}.`, ...present.map((stageName) => styles[stageName]), ...others].join(" ");
}

// Return a line with the label and the style of a stage.
function stageTrace(run, stageName, x, y) {
  const label = stageName === "random" ? "random weights" : `step ${run.stages[stageName].step}`;
  return lineTrace(run, stageName, x, y, label, { dash: STAGE_DASHES[stageName], width: stageName === "latest" ? 2 : 1.3, size: 0 });
}

// Return the x and the y of a curve that `_encode_histogram` in data.py encoded.
function decodeHistogram(base64) {
  const [firstX, spacing, ...density] = decodeFloats(base64);
  return [density.map((_, index) => firstX + index * spacing), density];
}

function histogramTraces(quantity) {
  return tracesOfAllStages((run, stageName) => {
    const histograms = lookUp(run.stages[stageName].histograms, lastLayer(run));
    const histogram = lookUp(histograms, quantity);
    // The panel of all pairs is left out where they are also split by class, which says more.
    if (!histogram || lookUp(histograms, `${quantity}_inter`)) return [];
    const traces = [];
    const control = lookUp(histograms, `${quantity}_control`);
    if (control && stageName === "latest" && showsDetail()) traces.push(lineTrace(run, "control", ...decodeHistogram(control), "permuted labels", CONTROL_STYLE));
    traces.push(stageTrace(run, stageName, ...decodeHistogram(histogram)));
    return traces;
  });
}

// Return a sentence with the last typical values of the boundary histograms, if one run is shown and has them.
function boundaryWords(comparison) {
  const [run, ...others] = shownRuns();
  if (!run || others.length) return "";
  const last = (quantity) => quantityTable(run, quantity)?.rows.at(-1)[run.layers.indexOf(lastLayer(run))] ?? NaN;
  const values = ["closest_inter", "farthest_intra"].flatMap((side) => ["", "_control"].map((end) => last(`${side}_${comparison}${end}`)));
  if (values.some(Number.isNaN)) return "";
  const [closest, closestControl, farthest, farthestControl] = values.map((value) => value.toFixed(2));
  return `Here the closest typically lie at ${closest}, against ${closestControl} with permuted labels, and the farthest at ${farthest}, against ${farthestControl}.`;
}

// Return a sentence on how far training has moved the boundary points and the ordinary pairs of their kind, if one run is shown.
function changeWords(comparison) {
  const [run, ...others] = shownRuns();
  const quantities = [`closest_inter_${comparison}`, `${comparison}_inter`, `farthest_intra_${comparison}`, `${comparison}_intra`];
  const tables = run && !others.length ? quantities.map((quantity) => quantityTable(run, quantity)) : [undefined];
  if (!tables.every((table) => table?.random || table?.rows.length > 1)) return "";
  if (!tables[0].random && run.stages.start?.probe !== run.stages.latest.probe) return ""; // The run went on with other data.
  const column = run.layers.indexOf(lastLayer(run));
  const changes = tables.map(({ random, rows }) => [(random ? decodeFloats(random) : rows[0])[column], rows.at(-1)[column]]);
  if (!changes.flat().every(Number.isFinite)) return "";
  const [closest, across, farthest, within] = changes.map((values) => values.map((value) => value.toFixed(2)).join(" to "));
  const from = tables[0].random ? "a random network" : `step ${run.steps[0]}`;
  const claim = comparison.startsWith("euclidean") ? " The paper expects the closest to rise and the farthest to fall, each by more than its ordinary pairs." : "";
  const acrossClasses = `the closest went from ${closest}, and ordinary pairs across classes from ${across}.`;
  const withinClasses = `The farthest went from ${farthest}, and ordinary pairs from one class from ${within}.`;
  return `From ${from} to step ${run.steps.at(-1)}, ${acrossClasses} ${withinClasses}${claim}`;
}

function drawHistograms() {
  const comparison = $("comparison").value;
  const quantityByTitle = {
    "closest other class": `closest_inter_${comparison}`,
    "farthest same class": `farthest_intra_${comparison}`,
    "pairs across classes": `${comparison}_inter`,
    "pairs from one class": `${comparison}_intra`,
    "all pairs": comparison,
  };
  const panels = Object.entries(quantityByTitle)
    .map(([title, quantity]) => ({ title, traces: histogramTraces(quantity) }))
    .filter(({ traces }) => traces.length);
  $("separation").hidden = !panels.some(({ title }) => title === "closest other class");
  $("reference").textContent = referenceWords(runsOf(panels.flatMap(({ traces }) => traces)));
  $("boundary-values").textContent = boundaryWords(comparison);
  $("boundary-change").textContent = changeWords(comparison);
  $("no-histograms").hidden = panels.length > 0;
  const containers = [...$("histograms").querySelectorAll(".plot")];
  containers.forEach((container, index) => setHeading(container, panels[index]?.title ?? "", stageWords(panels[index]?.traces ?? [])));

  // All panels get the same x range, which includes the value for a layer that changes nothing.
  const unchanged = comparison.endsWith("ratio") ? 1 : 0;
  const { low, high } = extent([unchanged, ...panels.flatMap(({ traces }) => traces.flatMap((trace) => trace.x))]);
  const x = { range: paddedRange(low, high), title: $("comparison").selectedOptions[0].text };
  panels.forEach(({ traces }, index) => {
    const top = 1.05 * extent(traces.flatMap((trace) => trace.y)).high;
    plotCurves(containers[index], traces, { x, y: { range: [0, top], isHidden: true }, verticalLines: [unchanged] });
  });
}

const reluDepth = (run) => Math.max(1, lookUp(run.relus, lastLayer(run)) ?? 1);

// Return the theory's curve for each ReLU depth that these runs have at the selected layer.
// It is black if all have the same, and else in the colour of the first run that has it.
function theoryTraces(runs) {
  const depths = runs.map(reluDepth);
  return unique(depths).map((depth, _, all) => {
    const y = Array.from(decodeFloats(data.theory[depth]));
    const x = y.map((__, index) => (index * Math.PI) / (y.length - 1));
    const name = `theory for ReLU depth ${depth}`;
    const describe = (index) => `${name}\n${formatNumber(x[index], 3)}: ${formatNumber(y[index], 3)}`;
    return { x, y, name, key: name, describe, width: 0.8, colour: all.length > 1 ? runs[depths.indexOf(depth)].colour : "#000" };
  });
}

function drawAngles() {
  const traces = tracesOfAllStages((run, stageName) => {
    const encoded = lookUp(run.stages[stageName].angles, lastLayer(run));
    if (!encoded) return [];
    // There are three rows: the angle in the reference, the mean angle at the layer, and its standard deviation.
    const values = Array.from(decodeFloats(encoded));
    const rowLength = values.length / 3;
    return [stageTrace(run, stageName, values.slice(0, rowLength), values.slice(rowLength, 2 * rowLength))];
  });
  $("angle-section").hidden = !traces.length;
  if (!traces.length) return;
  const depths = unique(runsOf(traces).map(reluDepth)).join(" or ");
  $("relus").textContent = `${depths} random ReLU layer${depths === "1" ? "" : "s"}`;
  setHeading($("angles"), "Mean angle of pairs", stageWords(traces));
  const guides = [{ x: [0, Math.PI], y: [0, Math.PI], name: "unchanged", colour: "#ccc", width: 1 }, ...theoryTraces(runsOf(traces))];
  const top = 1.1 * extent([Math.PI / 2, ...traces.flatMap((trace) => trace.y)]).high;
  plotCurves($("angles"), [...guides, ...traces], {
    x: { title: `angle at ${referenceWords(runsOf(traces))} (rad)`, range: [0, Math.PI] },
    y: { title: "mean angle at the layer (rad)", range: [0, top] },
  });
}
