"use strict";
// Draws the maps: the probe's samples in two dimensions at the selected layer, at the first and the last measurement.

const MAX_CLASSES_IN_A_PICTURE = 30;
const GREY_RGBA = 0x8c8c8cff;

// The labels of the classes that the key has picked. If it has picked none of a map's, all are shown.
let chosenClasses = new Set();

const selectedMapRun = () => data.runs[$("map-run").value];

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

function drawMaps() {
  chooseMapRun();
  const run = selectedMapRun();
  $("map-section").hidden = !run?.shown;
  if (!run?.shown) return;
  const layer = selectedLayer(run);
  // A map's `colours` holds each sample's class or target.
  const latest = run.stages.latest.map;
  const { colourOf, legend } = latest.are_classes ? classColours(latest) : targetColours(latest.colours);
  const chosen = legend.filter(({ label }) => chosenClasses.has(label));
  const shownEntries = chosen.length ? chosen : legend;
  $("classes").replaceChildren(...legend.map(keyEntry));
  $("map-layer").textContent = `at ${layer}`;
  $("map-rings").hidden = !(latest.are_classes && latest.colours.length);
  for (const stageName of ["start", "latest"]) {
    const stage = run.stages[stageName];
    const points = lookUp(stage?.map?.layers, layer);
    const container = $(`map-${stageName}`);
    setHeading(container, stage ? `Map at step ${stage.step}` : "", points ? `At ${layer}` : `There is no map of ${layer}.`);
    container.hidden = !points;
    if (!points) continue;
    const kept = [...points[0].keys()].filter((index) => !chosen.length || chosenClasses.has(stage.map.colours[index]));
    const [x, y, rings, labels] = [...points, stage.map.colours].map((values) => kept.map((index) => values[index]));
    const describe = (index) => describeSample(latest, labels[index]);
    const colours = stage.map.colours.length ? labels.map(colourOf) : undefined;
    const key = JSON.stringify([run.number, layer, ...chosenClasses]);
    plotMap(container, { run, key, x, y, rings, describe, size: 6, opacity: 0.8, colour: run.colour, colours }, points.slice(0, 2));
    charts.get(container).legend = shownEntries.length <= MAX_CLASSES_IN_A_PICTURE ? shownEntries : [];
  }
}

// Switch the maps to another run if theirs is hidden or has no map of the selected layer.
function chooseMapRun() {
  const hasMap = (run) => run.stages.latest.map && Object.values(run.stages).some(({ map }) => lookUp(map?.layers, selectedLayer(run)));
  const candidates = shownRuns().filter(hasMap);
  if (candidates.length && !candidates.includes(selectedMapRun())) $("map-run").value = data.runs.indexOf(candidates[0]);
}
