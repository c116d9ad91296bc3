"use strict";
// The explorer: its controls, and the curves by depth and through time.

const DASHES = { random: [2, 3], start: [9, 5], latest: [] };
const QUANTITY_OF = { non_finite: "rms", collapse: "participation_ratio", dead_units: "dead_units", scale: "scale",
  not_learning: "cka_to_start", input_scale: "rms", data_mismatch: "rms" };
const FEATURES = -1;

const layers = data.layers.map(([name]) => name);
const steps = [...new Set(data.runs.flatMap((run) => run.steps))].sort((a, b) => a - b);

const quantity = () => $("quantity").value;
const layerOf = (run) => (+$("layer").value === FEATURES ? run.features : layers[+$("layer").value]);
const step = () => steps[+$("slider").value];

// One quantity of one run: a row for each step that the page holds, and a column for each layer.
function table(run, name) {
  const entry = own(run.quantities, name);
  if (entry && !entry.rows) {
    const values = floats(entry.values), width = run.layers.length;
    entry.steps = run.steps.filter((_, k) => k % entry.stride === 0 || k === run.steps.length - 1);
    entry.rows = entry.steps.map((_, k) => values.subarray(k * width, (k + 1) * width));
    entry.range = extent(values);
  }
  return entry;
}

const rowAt = (entry) => Math.max(0, entry.steps.findLastIndex((each) => each <= step()));

function line(run, x, y, label, style = {}) {
  const name = [data.runs.length > 1 ? run.name : "", label].filter(Boolean).join(", ");
  const describe = (k) => `${name}\n${number(x[k], Number.isInteger(x[k]) ? 15 : 3)}: ${number(y[k], 5)}`;
  return { x, y: Array.from(y), name, describe, colour: run.colour, width: 2, size: x.length > 60 ? 0 : 4, ...style };
}

const PALE = { width: 7, opacity: 0.2, size: 0 };

// The same range at every step and for every run, so that moving the slider moves only the curves.
function valueAxis() {
  const entries = shownRuns().flatMap((run) => [quantity(), `${quantity()}_control`].map((name) => table(run, name))).filter(Boolean);
  const ends = entries.flatMap((entry) => [entry.range, extent(entry.random ? floats(entry.random) : [])]);
  const low = Math.min(...ends.map((end) => end.low)), high = Math.max(...ends.map((end) => end.high));
  const least = Math.min(...ends.map((end) => end.positive)), isLog = $("logarithmic").checked && high > 0;
  const range = isLog ? padded(Math.log10(least), Math.log10(high)).map((power) => 10 ** power) : padded(low, high);
  const label = own(data.labels, quantity());
  $("logarithmic").disabled = !(high > 0);
  $("left-out").hidden = !(isLog && low <= 0);
  return { isLog, range, title: label === "value" ? quantity() : label };
}

function profile(run, row, label, style) {
  return [false, true].map((isInner) => {
    const kept = run.layers.map((_, k) => k).filter((k) => run.inner.includes(run.layers[k]) === isInner);
    kept.sort((a, b) => layers.indexOf(run.layers[a]) - layers.indexOf(run.layers[b]));
    const trace = line(run, kept.map((k) => layers.indexOf(run.layers[k])), kept.map((k) => row[k]), label, style);
    trace.describe = (k) => `${trace.name}\n${layers[trace.x[k]]}: ${number(trace.y[k], 5)}`;
    return isInner ? { ...trace, width: 0.7, size: trace.size && 7, isHollow: true } : trace;
  }).filter((trace) => trace.x.length);
}

function drawDepth() {
  const faint = { width: 1.5, opacity: shownRuns().length === 1 ? 0.6 : 0.3, size: 0 };
  const traces = shownRuns().flatMap((run) => {
    const entry = table(run, quantity()), control = table(run, `${quantity()}_control`);
    if (!entry) return [];
    return [
      ...(entry.random ? profile(run, floats(entry.random), "random weights", { ...faint, dash: DASHES.random }) : []),
      ...(entry.steps.length > 1 ? profile(run, entry.rows[0], "start", { ...faint, dash: DASHES.start }) : []),
      ...(control ? profile(run, control.rows[rowAt(control)], "permuted labels", PALE).slice(0, 1) : []),
      ...profile(run, entry.rows[rowAt(entry)], `step ${entry.steps[rowAt(entry)]}`, { size: 4 }),
    ];
  });
  const key = [["Solid: the chosen step.", true], ["Dashed: the start.", traces.some(({ dash }) => dash === DASHES.start)],
    ["Dotted: random weights.", traces.some(({ dash }) => dash === DASHES.random)],
    ["Thick and pale: permuted labels.", traces.some(({ width }) => width === PALE.width)],
    ["Hollow points lie inside blocks.", traces.some(({ isHollow }) => isHollow)]];
  $("depth-key").textContent = key.filter(([, isDrawn]) => isDrawn).map(([text]) => text).join(" ");
  const every = Math.ceil((layers.length * 16) / $("depth").clientWidth);
  const names = new Map(data.layers.map(([, short], k) => [k, short]).filter(([k]) => k % every === 0));
  plotCurves($("depth"), traces, {
    x: { names, tilt: 0.96, range: [-0.5, layers.length - 0.5] },
    y: valueAxis(),
    marks: shownRuns().map((run) => layers.indexOf(layerOf(run))),
    onPick: (k) => { $("layer").value = k; onLayer(); },
  });
}

function drawTime() {
  const traces = shownRuns().flatMap((run) => {
    const entry = table(run, quantity()), control = table(run, `${quantity()}_control`), chosen = run.layers.indexOf(layerOf(run));
    if (!entry) return [];
    const curve = (source, k, label, style) => line(run, source.steps, source.rows.map((row) => row[k]), label, style);
    const faint = (k) => ({ opacity: 0.15 + (0.5 * k) / run.layers.length, width: 1, size: 0 });
    const others = $("all-layers").checked ? run.layers.map((name, k) => curve(entry, k, name, faint(k))) : [];
    if (chosen < 0) return others;
    return [...others, ...(control ? [curve(control, chosen, "permuted labels", PALE)] : []), curve(entry, chosen, layerOf(run), { width: 2.5 })];
  });
  const stride = Math.max(1, ...shownRuns().map((run) => table(run, quantity())?.stride ?? 1));
  $("thinned").textContent = stride > 1 ? `The page holds one in ${stride} measurements of this quantity.` : "";
  plotCurves($("time"), traces, {
    x: { title: "step", isWhole: true, range: padded(steps[0], steps.at(-1)) },
    y: valueAxis(),
    marks: [step()],
    onPick: (at) => { $("slider").value = steps.indexOf(at); drawCurves(); },
  });
}

function showValues() {
  $("step").textContent = step();
  $("values").replaceChildren(...shownRuns().map((run) => {
    const entry = table(run, quantity()), k = run.layers.indexOf(layerOf(run));
    const found = entry && k >= 0, where = `${data.runs.length > 1 ? `${run.name}: ` : ""}${layerOf(run)}`;
    return element("span", {}, swatch(run.colour), found ? `${where} at step ${entry.steps[rowAt(entry)]}: ` : `${where}: `,
      element("b", { className: "value" }, found ? number(entry.rows[rowAt(entry)][k], 6) : "not measured"));
  }));
}

function onQuantity() {
  const ranges = data.runs.map((run) => table(run, quantity())?.range).filter(Boolean);
  const low = Math.min(...ranges.map((range) => range.low)), high = Math.max(...ranges.map((range) => range.high));
  $("logarithmic").checked = low > 0 && high > 100 * low;
  $("reading").textContent = own(data.readings, quantity()) ?? "";
  drawCurves();
}

function drawCurves() {
  showValues();
  drawDepth();
  drawTime();
}

function drawLayer() {
  const names = [...new Set(shownRuns().map(layerOf))].join(", ");
  document.querySelectorAll(".layer-name").forEach((each) => { each.textContent = `at ${names}`; });
  chooseMapRun();
  if (!$("map-section").hidden) drawMaps();
  drawHistograms();
  drawAngles();
}

function onLayer() {
  drawCurves();
  drawLayer();
}

function jumpTo(name, layer, at) {
  if (own(data.labels, name)) $("quantity").value = name;
  if (layers.includes(layer)) $("layer").value = layers.indexOf(layer);
  if (at !== undefined) $("slider").value = Math.max(0, steps.findLastIndex((each) => each <= at));
  onQuantity();
  drawLayer();
  $("explore").scrollIntoView();
}

const nextFrame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));

async function setUp() {
  const options = (names) => names.map((name) => new Option(name, name));
  $("quantity").append(element("optgroup", { label: "Main" }, ...options(data.main)), element("optgroup", { label: "Others" }, ...options(data.others)));
  $("quantity").value = ["knn_accuracy", "knn_r2", "participation_ratio"].find((name) => data.main.includes(name)) ?? $("quantity").value;
  const features = new Set(data.runs.map((run) => run.features));
  if (features.size > 1) $("layer").append(new Option("each run's features", FEATURES));
  $("layer").append(...data.layers.map(([name, short], k) => element("option", { value: k, title: name }, name.length > 32 ? short : name)));
  $("layer").value = data.layer === null && features.size > 1 ? FEATURES : Math.max(0, layers.indexOf(data.layer ?? data.runs[0].features));
  Object.assign($("slider"), { max: steps.length - 1, value: steps.length - 1, disabled: steps.length < 2, oninput: drawCurves });

  $("map-run").append(...data.runs.flatMap((run, k) => (run.stages.latest.map ? [new Option(run.name, k)] : [])));
  $("map-section").hidden = !$("map-run").options.length;
  $("map-run").hidden = $("runs").hidden = data.runs.length < 2;
  $("runs").append(...data.runs.map((run) => {
    const onchange = (event) => { run.shown = event.target.checked; drawOverview(); onLayer(); };
    return element("label", {}, element("input", { type: "checkbox", checked: true, onchange }), swatch(run.colour), run.name);
  }));

  $("quantity").onchange = onQuantity;
  $("layer").onchange = onLayer;
  $("logarithmic").onchange = drawCurves;
  $("all-layers").onchange = drawTime;
  $("comparison").onchange = drawHistograms;
  $("map-run").onchange = drawMaps;
  for (const button of document.querySelectorAll("#findings button")) {
    const { run, kind, layer, step: at } = button.dataset;
    button.onclick = () => {
      for (const option of $("map-run").options) option.selected ||= option.textContent === run;
      jumpTo(own(QUANTITY_OF, kind) ?? "knn_accuracy", layer, +at);
    };
  }

  for (const title of $("overview").querySelectorAll("h3")) title.onclick = () => jumpTo(title.textContent);
  onQuantity();
  // The explorer is painted before the charts further down are drawn.
  await allDrawn();
  await nextFrame();
  performance.mark("painted");
  drawLayer();
  await allDrawn();
  await nextFrame();
  document.body.dataset.ready = "true";
}

setUp();
