"use strict";
// The maps of the probe at the chosen layer, at the start and now.

// The colour of a class or a target on a run's maps, and the entries of their key.
function mapColours(run) {
  const { colours = [], are_classes: areClasses } = run.stages.latest.map;
  if (!areClasses) {
    const targets = extent(colours.map(Number)), { Viridis256 } = Bokeh.Palettes;
    const colourOf = (target) => `#${(Viridis256[Math.round(255 * share(Number(target), targets))] ?? 0x8c8c8cff).toString(16).padStart(8, "0")}`;
    const key = [0, 0.25, 0.5, 0.75, 1].map((part) => targets.low + part * (targets.high - targets.low));
    return { colourOf, key: key.map((target) => [`target ${number(target, 3)}`, colourOf(target)]) };
  }
  const classes = [...new Set(colours)].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const nth = (k) => (classes.length > COLOURS.length ? `hsl(${Math.round(k * 137.5) % 360},65%,${35 + (k % 3) * 12}%)` : COLOURS[k]);
  return { colourOf: (name) => nth(classes.indexOf(name)), key: classes.map((name, k) => [name, nth(k)]) };
}

function drawMaps() {
  const run = data.runs[+$("map-run").value], latest = run.stages.latest.map, { colourOf, key } = mapColours(run);
  const entries = key.map(([name, colour]) => element("span", {}, swatch(colour, "dot"), name));
  $("classes").replaceChildren(...(key.length > 30 ? [`There are ${key.length} classes. Point at a sample to see which is its own.`] : entries));
  $("map-layer").textContent = `at ${layerOf(run)}`;
  $("map-rings").hidden = !(latest.are_classes && latest.colours.length);
  for (const stage of ["start", "latest"]) {
    const map = run.stages[stage]?.map, points = own(map?.layers, layerOf(run)), target = $(`map-${stage}`);
    target.parentElement.hidden = !run.stages[stage];
    target.previousElementSibling.textContent = `Step ${run.stages[stage]?.step}${points ? "" : ": no map of this layer"}`;
    target.hidden = !points;
    if (!points) continue;
    const [x, y, rings] = points, describe = (k) => (map.are_classes ? map.colours[k] && `class ${map.colours[k]}` : `target ${number(Number(map.colours[k]), 4)}`);
    plotMap(target, { x, y, rings, describe, size: 6, opacity: 0.8, colour: run.colour, colours: map.colours.map(colourOf) });
  }
}

// Away from a run that is hidden, or that has no map of the chosen layer.
function chooseMapRun() {
  const fitting = shownRuns().filter((run) => run.stages.latest.map && Object.values(run.stages).some(({ map }) => own(map?.layers, layerOf(run))));
  if (fitting.length && !fitting.includes(data.runs[+$("map-run").value])) $("map-run").value = data.runs.indexOf(fitting[0]);
}
