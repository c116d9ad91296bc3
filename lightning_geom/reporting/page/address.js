"use strict";
// Keeps the view and the reader's place in the address, so that a link can be shared and Back returns.

// The places that an address can name, from the top of the page down.
const PLACES = ["explore", "time", "map-section", "mistakes", "histogram-section", "angle-section"];

const placeElement = (place) => (place === "time" ? $("time").parentElement : $(place));

// Return the last place that has reached the upper half of the window, or undefined above them all.
function presentPlace() {
  const isReached = (element) => element.offsetHeight && element.getBoundingClientRect().top < innerHeight / 2;
  return PLACES.findLast((place) => isReached(placeElement(place)));
}

// The curve through time is shown with the controls and the explanation above it, as far as the window has room.
function scrollToPlace(place) {
  placeElement(place === "time" ? "explore" : place).scrollIntoView();
  if (place === "time") placeElement(place).scrollIntoView({ block: "nearest" });
}

// Put the view into the address. With `isNew` it becomes a step in the browser's history.
function writeAddress({ place = presentPlace(), isNew = false } = {}) {
  const view = new URLSearchParams({ quantity: selectedQuantity(), step: selectedStep(), log: Number($("logarithmic").checked) });
  const layer = chosenLayer();
  view.set(...(layer ? ["layer", layer.name] : ["each", $("layer").value]));
  if (layer && families.length > 1) view.set("of", layer.family.name);
  if ($("all-layers").checked) view.set("others", 1);
  if ($("comparison").selectedIndex) view.set("pairs", $("comparison").value);
  if (hasSeveralRuns && selectedMapRun()) view.set("map", selectedMapRun().name);
  for (const run of data.runs.filter(({ shown }) => !shown)) view.append("hide", run.name);
  for (const label of chosenClasses) view.append("class", label);
  if (chosenRow() !== undefined) view.set("point", chosenRow());
  if (place) view.set("at", place);
  try {
    history[isNew ? "pushState" : "replaceState"]({ isVisited: true }, "", `#${view}`);
  } catch {
    // A page inside a notebook or a dashboard has no address of its own.
  }
}

// Select the option with that value, or else the first.
function selectOption(menu, value) {
  menu.selectedIndex = Math.max(0, [...menu.options].findIndex((option) => option.value === String(value)));
}

// Set every control from the address. What it lacks, or names and this page has not, gets its default.
function readAddress() {
  const view = new URLSearchParams(location.hash.slice(1));
  const [step, row] = ["step", "point"].map((name) => Number.parseInt(view.get(name), 10));
  const usual = ["knn_accuracy", "knn_r2", "participation_ratio"].filter((name) => data.main.includes(name));
  selectQuantity([view.get("quantity"), ...usual, ...data.main, ...data.others].find((name) => lookUp(data.labels, name)));
  if (view.has("log")) $("logarithmic").checked = view.get("log") === "1";
  selectLayer([view.get("layer"), data.layer].find((name) => layerChoices.some((choice) => choice.name === name)), runNamed(view.get("of")));
  if ([FEATURES, LARGEST].includes(view.get("each"))) $("layer").value = view.get("each");
  $("slider").value = indexAtStep(allSteps, Number.isNaN(step) ? Infinity : step);
  $("all-layers").checked = view.has("others");
  selectOption($("comparison"), view.get("pairs"));
  selectOption($("map-run"), data.runs.indexOf(runNamed(view.get("map"))));
  chosenClasses = new Set(view.getAll("class"));
  chooseRow(row);
  for (const run of data.runs) run.shown = run.checkbox.checked = !view.getAll("hide").includes(run.name);
  drawOverview();
}

// Scroll to the place that the address names, if it names one.
function followAddress() {
  const place = new URLSearchParams(location.hash.slice(1)).get("at");
  if (PLACES.includes(place)) scrollToPlace(place);
}

// Follow a link within the page: `select` changes the view, and Back undoes that.
function goTo(place, select = () => {}) {
  writeAddress();
  select();
  writeAddress({ place, isNew: true });
  drawSelection();
  scrollToPlace(place);
}
