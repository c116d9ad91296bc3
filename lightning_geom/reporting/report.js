"use strict";
// The charts below the overview. Plotly reads tags and $, so it gets users' names only escaped.

const DASHES = { random: "dot", start: "dash", latest: "solid" };
const QUANTITY_OF = { non_finite: "rms", collapse: "participation_ratio", dead_units: "dead_units", scale: "scale",
  not_learning: "cka_to_start", input_scale: "rms", data_mismatch: "rms" };
const FEATURES = -1;

const layers = data.layers.map(([name]) => name);
const steps = [...new Set(data.runs.flatMap((run) => run.steps))].sort((a, b) => a - b);

const escaped = (text) => String(text).replace(/[&<>$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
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

function plot(target, traces, layout) {
  // A chart that finds its own margins is drawn twice, so the many small ones state theirs.
  const axis = { automargin: !layout.margin, zeroline: false, gridcolor: "#eee", fixedrange: true, exponentformat: "e" };
  const whole = { showlegend: false, hovermode: "closest", font: { family: "system-ui, sans-serif", size: 11 },
    margin: { l: 10, r: 10, t: 8, b: 10 }, hoverlabel: { namelength: -1 }, ...layout,
    xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis } };
  return Plotly.react(target, traces, whole, { displayModeBar: false, responsive: true });
}

function line(run, x, y, label, style = {}, more = {}) {
  const name = escaped([data.runs.length > 1 ? run.name : "", label].filter(Boolean).join(", "));
  return { x, y: Array.from(y), name, mode: x.length > 60 ? "lines" : "lines+markers", marker: { size: 5 },
    line: { color: run.colour, width: 2, ...style }, hovertemplate: "%{x}: %{y:.5g}", ...more };
}

const PALE = [{ width: 7 }, { opacity: 0.2, mode: "lines" }];
const upright = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: "#999", width: 1 }, layer: "below" });

// The same range at every step and for every run, so that moving the slider moves only the curves.
function valueAxis() {
  const entries = shownRuns().flatMap((run) => [quantity(), `${quantity()}_control`].map((name) => table(run, name))).filter(Boolean);
  const ends = entries.flatMap((entry) => [entry.range, extent(entry.random ? floats(entry.random) : [])]);
  const isLog = $("logarithmic").checked, scaled = isLog ? Math.log10 : (x) => x;
  const low = scaled(Math.min(...ends.map((end) => (isLog ? end.positive : end.low))));
  const high = scaled(Math.max(...ends.map((end) => end.high)));
  const margin = 0.05 * (high - low || Math.abs(high) || 1), label = own(data.labels, quantity());
  return { type: isLog ? "log" : "linear", title: { text: escaped(label === "value" ? quantity() : label) },
    range: Number.isFinite(margin) ? [low - margin, high + margin] : undefined };
}

function profile(run, row, label, style, more = {}) {
  return [false, true].map((isInner) => {
    const kept = run.layers.map((_, k) => k).filter((k) => run.inner.includes(run.layers[k]) === isInner);
    kept.sort((a, b) => layers.indexOf(run.layers[a]) - layers.indexOf(run.layers[b]));
    const inner = { marker: { size: 7, symbol: "circle-open" }, line: { color: run.colour, ...style, width: 0.7 } };
    return line(run, kept.map((k) => layers.indexOf(run.layers[k])), kept.map((k) => row[k]), label, style,
      { text: kept.map((k) => escaped(run.layers[k])), hovertemplate: "%{text}: %{y:.5g}", ...more, ...(isInner ? inner : {}) });
  }).filter((trace) => trace.x.length);
}

function drawDepth() {
  const isAlone = shownRuns().length === 1, faint = { opacity: isAlone ? 0.6 : 0.3, mode: "lines" };
  const traces = shownRuns().flatMap((run) => {
    const entry = table(run, quantity()), control = table(run, `${quantity()}_control`);
    if (!entry) return [];
    return [
      ...(entry.random ? profile(run, floats(entry.random), "random weights", { dash: "dot", width: 1.5 }, faint) : []),
      ...(entry.steps.length > 1 ? profile(run, entry.rows[0], "start", { dash: "dash", width: 1.5 }, faint) : []),
      ...(control ? profile(run, control.rows[rowAt(control)], "permuted labels", ...PALE).slice(0, 1) : []),
      ...profile(run, entry.rows[rowAt(entry)], `step ${entry.steps[rowAt(entry)]}`, {}),
    ];
  });
  const every = Math.ceil((layers.length * 16) / $("depth").clientWidth), ticks = layers.map((_, k) => k).filter((k) => k % every === 0);
  const xaxis = { tickvals: ticks, ticktext: ticks.map((k) => escaped(data.layers[k][1])), tickangle: -55, range: [-0.5, layers.length - 0.5] };
  return plot("depth", traces, { xaxis, yaxis: valueAxis(), shapes: shownRuns().map((run) => upright(layers.indexOf(layerOf(run)))) });
}

function drawTime() {
  const traces = shownRuns().flatMap((run) => {
    const entry = table(run, quantity()), control = table(run, `${quantity()}_control`), chosen = run.layers.indexOf(layerOf(run));
    if (!entry) return [];
    const curve = (source, k, label, style, more) => line(run, source.steps, source.rows.map((row) => row[k]), label, style, more);
    const faint = (k) => ({ opacity: 0.15 + (0.5 * k) / run.layers.length, mode: "lines" });
    const others = $("all-layers").checked ? run.layers.map((name, k) => curve(entry, k, name, { width: 1 }, faint(k))) : [];
    if (chosen < 0) return others;
    return [...others, ...(control ? [curve(control, chosen, "permuted labels", ...PALE)] : []), curve(entry, chosen, layerOf(run), { width: 2.5 })];
  });
  const stride = Math.max(1, ...shownRuns().map((run) => table(run, quantity())?.stride ?? 1));
  $("thinned").textContent = stride > 1 ? `The page holds one in ${stride} measurements of this quantity.` : "";
  return plot("time", traces, { xaxis: { title: { text: "step" } }, yaxis: valueAxis(), shapes: [upright(step())] });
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

function drawMaps() {
  const run = data.runs[+$("map-run").value], latest = run.stages.latest.map;
  const classes = latest?.are_classes ? [...new Set(latest.colours)].sort((a, b) => a.localeCompare(b, "en", { numeric: true })) : [];
  const colourOf = (k) => (classes.length > COLOURS.length ? `hsl(${(k * 137.5) % 360},65%,${35 + (k % 3) * 12}%)` : COLOURS[k]);
  $("classes").replaceChildren(...(classes.length > 30 ? [] : classes).map((name, k) => element("span", {}, swatch(colourOf(k), "dot"), name)));
  $("map-rings").hidden = !classes.length;
  for (const stage of ["start", "latest"]) {
    const map = run.stages[stage]?.map, columns = own(map?.layers, layerOf(run)), target = $(`map-${stage}`);
    target.parentElement.hidden = !run.stages[stage];
    target.previousElementSibling.textContent = `Step ${run.stages[stage]?.step}${columns ? "" : ": no map of this layer"}`;
    target.hidden = !columns;
    if (!columns) continue;
    const [x, y, marks] = columns, byClass = map.colours.map((name) => colourOf(classes.indexOf(name)));
    const colours = map.are_classes ? { color: classes.length ? byClass : run.colour }
      : { color: map.colours.map(Number), colorscale: "Viridis", colorbar: { thickness: 10, title: { text: "target" } } };
    const marker = { size: 6, opacity: 0.8, line: { color: "#000", width: marks.map((mark) => 1.2 * mark) }, ...colours };
    const text = map.colours.map((colour) => escaped(typeof colour === "number" ? number(colour, 4) : colour));
    const bare = { showticklabels: false, showgrid: false, showline: true, mirror: true, linecolor: "#ddd" };
    plot(target, [{ x, y, mode: "markers", marker, text, hoverinfo: text.length ? "text" : "skip" }],
      { margin: { l: 10, r: 10, t: 8, b: 10 }, xaxis: bare, yaxis: { ...bare, scaleanchor: "x" } });
  }
}

function stageLines(read) {
  return shownRuns().flatMap((run) => Object.entries(run.stages).flatMap(([name, stage]) => {
    const label = name === "random" ? "random weights" : `step ${stage.step}`;
    return read(run, stage, name === "latest", (x, y) => line(run, x, y, label, { dash: DASHES[name], width: name === "latest" ? 2 : 1.3 },
      { mode: "lines", hovertemplate: "%{x:.3g}: %{y:.3g}" }));
  }));
}

function drawHistograms() {
  const kind = $("comparison").value, outline = (text) => {
    const [first, width, ...density] = floats(text);
    return [density.map((_, k) => first + k * width), density];
  };
  const traces = (name) => stageLines((run, stage, isLatest, make) => {
    const stored = own(stage.histograms, layerOf(run)), control = isLatest && own(stored, `${name}_control`);
    if (!own(stored, name)) return [];
    const pale = control ? [line(run, ...outline(control), "permuted labels", PALE[0], { ...PALE[1], hovertemplate: "%{x:.3g}: %{y:.3g}" })] : [];
    return [...pale, make(...outline(stored[name]))];
  });
  let panels = [["closest other class", `closest_inter_${kind}`], ["farthest same class", `farthest_intra_${kind}`],
    ["pairs from different classes", `${kind}_inter`], ["pairs from one class", `${kind}_intra`]]
    .map(([title, name]) => [title, traces(name)]).filter(([, lines]) => lines.length);
  if (!panels.length) panels = [["all pairs", traces(kind)]].filter(([, lines]) => lines.length);
  $("histograms").querySelectorAll(".plot").forEach((old) => Plotly.purge(old));
  $("histograms").replaceChildren(...panels.map(([title]) => element("section", {}, element("h3", {}, title), element("div", { className: "plot" }))));
  if (!panels.length) $("histograms").append(element("p", {}, "There are none for this layer."));
  const unchanged = kind.endsWith("ratio") ? 1 : 0;
  const { low, high } = extent([unchanged, ...panels.flatMap(([, lines]) => lines.flatMap((each) => each.x))]);
  const xaxis = { range: [low - 0.03 * (high - low), high + 0.03 * (high - low)], title: { text: $("comparison").selectedOptions[0].text } };
  panels.forEach(([, lines], k) => plot($("histograms").children[k].lastChild, lines,
    { margin: { l: 10, r: 10, t: 8, b: 40 }, xaxis, yaxis: { rangemode: "tozero", showticklabels: false, showgrid: false }, shapes: [upright(unchanged)] }));
}

function drawAngles() {
  const traces = stageLines((run, stage, _, make) => {
    const stored = own(stage.angles, layerOf(run)), values = Array.from(stored ? floats(stored) : []), count = values.length / 3;
    return count ? [make(values.slice(0, count), values.slice(count, 2 * count))] : [];
  });
  $("angle-section").hidden = !traces.length;
  if (!traces.length) return;
  const [run] = shownRuns(), depth = Math.max(1, own(run.relus, layerOf(run)) ?? 1), y = Array.from(floats(data.theory[depth]));
  const guide = { mode: "lines", hovertemplate: "%{x:.3g}: %{y:.3g}" };
  traces.unshift({ ...guide, x: [0, Math.PI], y: [0, Math.PI], name: "unchanged", line: { color: "#ccc", width: 1 } },
    { ...guide, x: y.map((_, k) => (k * Math.PI) / (y.length - 1)), y, name: `theory for ReLU depth ${depth}`, line: { color: "#000", width: 1 } });
  const top = 1.1 * Math.max(Math.PI / 2, ...traces.slice(2).flatMap((trace) => trace.y));
  plot("angles", traces, { xaxis: { title: { text: "angle in the reference (rad)" } }, yaxis: { title: { text: "mean angle at the layer (rad)" }, range: [0, top] } });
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

function onStep() {
  showValues();
  drawDepth();
  Plotly.relayout("time", { "shapes[0].x0": step(), "shapes[0].x1": step() });
}

function drawLayer() {
  const names = [...new Set(shownRuns().map(layerOf))].join(", ");
  document.querySelectorAll(".layer-name").forEach((each) => { each.textContent = `at ${names}`; });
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

function setUp() {
  const options = (names) => names.map((name) => new Option(name, name));
  $("quantity").append(element("optgroup", { label: "Main" }, ...options(data.main)), element("optgroup", { label: "Others" }, ...options(data.others)));
  $("quantity").value = ["knn_accuracy", "knn_r2", "participation_ratio"].find((name) => data.main.includes(name)) ?? $("quantity").value;
  const features = new Set(data.runs.map((run) => run.features));
  if (features.size > 1) $("layer").append(new Option("each run's features", FEATURES));
  $("layer").append(...layers.map((name, k) => new Option(name, k)));
  $("layer").value = data.layer === null && features.size > 1 ? FEATURES : Math.max(0, layers.indexOf(data.layer ?? data.runs[0].features));
  Object.assign($("slider"), { max: steps.length - 1, value: steps.length - 1, disabled: steps.length < 2, oninput: onStep });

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
    const { kind, layer, step: at } = button.dataset;
    button.onclick = () => jumpTo(own(QUANTITY_OF, kind) ?? "knn_accuracy", layer, +at);
  }

  for (const title of $("overview").querySelectorAll("h3")) title.onclick = () => jumpTo(title.textContent);
  onQuantity();
  $("depth").on("plotly_click", ({ points }) => { $("layer").value = points[0].x; onLayer(); });
  // These two are painted before the charts further down are drawn.
  requestAnimationFrame(() => setTimeout(() => {
    performance.mark("painted");
    drawLayer();
    document.body.dataset.ready = "true";
  }));
}

setUp();
