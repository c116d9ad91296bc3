"use strict";
// Draws the maps: the probe's samples in two dimensions at the selected layer, at the first and the last measurement.

const MAX_CLASSES_IN_A_PICTURE = 30;
const GREY_RGBA = 0x8c8c8cff;

// The labels of the classes that the key has picked. If it has picked none of a map's, all are shown.
let chosenClasses = new Set();
// The sample that the reader has picked, if any: its run, and its row in that run's map.
let chosenSample;

const selectedMapRun = () => data.runs[$("map-run").value];
// In another run's map, the same row is another sample.
const chosenRow = () => (chosenSample?.run === selectedMapRun() ? chosenSample?.row : undefined);

// Pick a row of the shown map. One that the map lacks, or has no prediction for, picks nothing.
function chooseRow(row) {
  chosenSample = selectedMapRun()?.descriptions?.[row] ? { run: selectedMapRun(), row } : undefined;
}

// Return colourOf(target) and the key's entries, for regression targets.
function targetColours(targets) {
  const range = extent(targets.map(Number));
  const colourOf = (target) => {
    const index = Math.round(255 * fractionOf(Number(target), range));
    const rgba = Bokeh.Palettes.Viridis256[index] ?? GREY_RGBA;
    return `#${rgba.toString(16).padStart(8, "0")}`;
  };
  const legendTargets = [0, 0.25, 0.5, 0.75, 1].map((fraction) => range.low + fraction * (range.high - range.low));
  return { colourOf, legend: legendTargets.map((target) => ({ text: `target ${formatNumber(target, 3)}`, colour: colourOf(target) })) };
}

// Return colourOf(label) and the key's entries, for classes.
function classColours({ colours: labels, class_names: names }) {
  const classes = unique(labels).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const colours = new Map(classes.map((label, index) => [label, distinctColour(index, classes.length)]));
  const legend = classes.map((label) => ({ label, text: lookUp(names, label) ?? label, colour: colours.get(label) }));
  return { colourOf: (label) => colours.get(label), legend };
}

function describeSample({ are_classes: areClasses, class_names: names }, label) {
  if (!areClasses) return `target ${formatNumber(Number(label), 4)}`;
  return label === undefined ? "" : `class ${lookUp(names, label) ?? label}`;
}

// Return an entry of the key. That of a class is a button that picks it.
function keyEntry({ label, text, colour }) {
  if (label === undefined) return htmlElement("span", {}, swatch(colour), text);
  const button = htmlElement("button", { ariaPressed: String(chosenClasses.has(label)) }, swatch(colour), text);
  button.onclick = () => {
    if (!chosenClasses.delete(label)) chosenClasses.add(label);
    const position = [...$("classes").children].indexOf(button);
    drawMaps();
    writeAddress();
    $("classes").children[position].focus();
  };
  return button;
}

// Return a row's card among the run's hardest samples, or else among the mistakes of a pair, or undefined.
const sampleCard = (row) => [...$("mistakes").querySelectorAll(".mistakes:not([hidden]) [data-row]")].findLast((card) => Number(card.dataset.row) === row);

// Say which sample is picked, and lead to its card if it has one.
function showSample(run) {
  for (const section of $("mistakes").children) section.hidden = section.dataset.run !== run?.name;
  const card = sampleCard(chosenRow());
  for (const each of $("mistakes").querySelectorAll("[data-row]")) each.ariaCurrent = String(each === card);
  $("sample").hidden = !run || chosenRow() === undefined;
  if ($("sample").hidden) return;
  const link = htmlElement("button", { className: "link" }, "See it among the mistakes");
  link.onclick = () => {
    card.closest("details")?.setAttribute("open", "");
    goTo("mistakes");
    card.focus();
  };
  $("sample").replaceChildren(card?.querySelector("img")?.cloneNode() ?? "", htmlElement("span", {}, `Circled: ${run.descriptions[chosenRow()]}. `, card ? link : "Only the worst mistakes have a card below."));
}

function drawMap(container, run, stage, colourOf, isFiltered) {
  const layer = lastLayer(run);
  const points = stage.map.layers[layer];
  const rows = [...points[0].keys()].filter((row) => !isFiltered || chosenClasses.has(stage.map.colours[row]));
  const [x, y, rings, labels] = [...points, stage.map.colours].map((values) => rows.map((row) => values[row]));
  // The first map of a run that went on with other data has other samples.
  const hasPredictions = run.descriptions && stage.probe === run.stages.latest.probe;
  const describe = (index) => (hasPredictions && stage === run.stages.latest ? run.descriptions[rows[index]] : describeSample(run.stages.latest.map, labels[index]));
  const colours = stage.map.colours.length ? labels.map(colourOf) : undefined;
  const key = JSON.stringify([run.number, layer, ...chosenClasses]);
  const traces = [{ run, key, x, y, rings, describe, size: 6, opacity: 0.8, colour: run.colour, colours }];
  // Marks lie on top, and have no tooltip of their own.
  const mark = (wanted, style) => {
    const marked = rows.filter((row) => hasPredictions && wanted.includes(row));
    const pick = (values) => marked.map((row) => values[row]);
    traces.push({ x: pick(points[0]), y: pick(points[1]), colours: pick(stage.map.colours).map(colourOf), colour: "#000", ...style });
  };
  const isConfused = (row) => run.predicted?.[row] !== stage.map.colours[row] && chosenClasses.has(run.predicted?.[row]);
  if (isFiltered) mark(rows.filter(isConfused), { size: 13, marker: "diamond" });
  mark(run.hardest, { size: 11, marker: "square" });
  for (const size of [24, 26, 28]) mark([chosenRow()], { size, isHollow: true });
  plotMap(container, traces, rows.length ? [x, y] : points.slice(0, 2), (_, index) => {
    chooseRow(hasPredictions ? rows[index] : undefined);
    drawMaps();
    writeAddress();
  });
}

function drawMaps() {
  chooseMapRun();
  const run = selectedMapRun()?.shown ? selectedMapRun() : undefined;
  $("map-section").hidden = !run;
  showSample(run);
  if (!run) return;
  const layer = lastLayer(run) ?? chosenLayer().name;
  // A map's `colours` holds each sample's class or target.
  const latest = run.stages.latest.map;
  const { colourOf, legend } = latest.are_classes ? classColours(latest) : targetColours(latest.colours);
  const chosen = legend.filter(({ label }) => chosenClasses.has(label));
  const shownEntries = chosen.length ? chosen : legend;
  const whose = hasSeveralRuns ? ` of ${run.name}` : "";
  $("classes").replaceChildren(...legend.map(keyEntry));
  $("filtered").hidden = !chosen.length;
  $("of-mistakes").hidden = !run.descriptions;
  $("map-layer").textContent = `at ${layer}`;
  $("map-rings").hidden = !(latest.are_classes && latest.colours.length);
  $("map-squares").hidden = !run.descriptions || !$("sample").hidden;
  // Both maps are shown or hidden before either is drawn, since each takes its scale from the room that it has.
  const drawn = ["start", "latest"].map((stageName) => [$(`map-${stageName}`), run.stages[stageName]]).filter(([container, stage]) => {
    container.hidden = !lookUp(stage?.map?.layers, lastLayer(run));
    setHeading(container, stage ? `Map at step ${stage.step}` : "", container.hidden ? `There is no map of ${layer}${whose}.` : `At ${layer}${whose}`);
    return !container.hidden;
  });
  for (const [container, stage] of drawn) {
    drawMap(container, run, stage, colourOf, chosen.length > 0);
    const marks = [latest.are_classes && "Rings: boundary points.", run.descriptions && "Squares: the hardest samples.", run.predicted && chosen.length > 1 && "Diamonds: mixed up among these classes.", chosenRow() !== undefined && $("sample").innerText.split(". ")[0]];
    charts.get(container).legend = [...(shownEntries.length <= MAX_CLASSES_IN_A_PICTURE ? shownEntries : []), { text: marks.filter(Boolean).join(" ") }];
  }
}

// Switch the maps to another run if theirs is hidden or has no map of the selected layer. The menu says which are so.
function chooseMapRun() {
  const hasMap = (run) => Object.values(run.stages).some(({ map }) => lookUp(map?.layers, lastLayer(run)));
  for (const option of $("map-run").options) {
    const run = data.runs[option.value];
    const obstacle = !run.shown ? " (hidden)" : hasMap(run) ? "" : " (no map of this layer)";
    Object.assign(option, { text: run.name + obstacle, disabled: Boolean(obstacle) });
  }
  const possible = [...$("map-run").options].filter(({ disabled }) => !disabled);
  if (possible.length && !possible.some(({ selected }) => selected)) possible[0].selected = true;
}
