"use strict";
// Starts the page: it fills the controls, redraws when they change, and keeps the view in the address.

// The quantity to show when a finding of each kind is clicked.
const QUANTITY_OF_FINDING = { non_finite: "rms", collapse: "participation_ratio", dead_units: "dead_units", scale: "scale",
  not_learning: "cka_to_start", input_scale: "rms", data_mismatch: "rms" };

function explainQuantity() {
  const { title, text, better } = data.explanations[selectedQuantity()] ?? {};
  const direction = better ? "Higher is better." : "Neither direction is better in itself.";
  $("explanation").replaceChildren(...(title ? [htmlElement("b", {}, `${title}. `), `${text} ${direction}`] : []));
}

// Select a quantity if the page has it, on a log scale if it is no score and spans over two orders of magnitude.
function selectQuantity(quantity) {
  if (lookUp(data.labels, quantity)) $("quantity").value = quantity;
  const extents = data.runs.map(selectedTable).filter(Boolean).map((table) => table.extent);
  const low = Math.min(...extents.map((each) => each.low));
  const high = Math.max(...extents.map((each) => each.high));
  $("logarithmic").checked = low > 0 && high > 100 * low && !data.explanations[selectedQuantity()]?.better;
}

// Say where the charts below do not show the slider's step.
function markFixedSteps() {
  for (const note of document.querySelectorAll(".fixed-steps")) note.hidden = selectedStep() === allSteps.at(-1);
}

// Draw the sections that show only the selected layer.
function drawLayerSections() {
  const names = unique(shownRuns().map(selectedLayer)).join(", ");
  for (const heading of document.querySelectorAll(".layer-name")) heading.textContent = `at ${names}`;
  markFixedSteps();
  drawMaps();
  drawHistograms();
  drawAngles();
}

function writeAddress() {
  const view = new URLSearchParams({ quantity: selectedQuantity(), step: selectedStep(), log: Number($("logarithmic").checked) });
  const choice = $("layer").value;
  view.set(...(allLayers[choice] === undefined ? ["each", choice] : ["layer", allLayers[choice]]));
  if ($("all-layers").checked) view.set("others", 1);
  if ($("comparison").selectedIndex) view.set("pairs", $("comparison").value);
  if (hasSeveralRuns && selectedMapRun()) view.set("map", selectedMapRun().name);
  for (const run of data.runs.filter(({ shown }) => !shown)) view.append("hide", run.name);
  for (const label of chosenClasses) view.append("class", label);
  try {
    history.replaceState(null, "", `#${view}`);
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
  const usual = ["knn_accuracy", "knn_r2", "participation_ratio"].filter((name) => data.main.includes(name));
  selectQuantity([view.get("quantity"), ...usual, ...data.main, ...data.others].find((name) => lookUp(data.labels, name)));
  if (view.has("log")) $("logarithmic").checked = view.get("log") === "1";
  selectLayer([view.get("layer"), data.layer].find((name) => allLayers.includes(name)) ?? "");
  if ([FEATURES, LARGEST].includes(view.get("each"))) $("layer").value = view.get("each");
  const step = Number.parseInt(view.get("step"), 10);
  $("slider").value = indexAtStep(allSteps, Number.isNaN(step) ? Infinity : step);
  $("all-layers").checked = view.has("others");
  selectOption($("comparison"), view.get("pairs"));
  selectOption($("map-run"), data.runs.indexOf(runNamed(view.get("map"))));
  chosenClasses = new Set(view.getAll("class"));
  for (const run of data.runs) run.shown = run.checkbox.checked = !view.getAll("hide").includes(run.name);
  drawOverview();
}

function drawSelection() {
  explainQuantity();
  drawCurves();
  drawLayerSections();
}

function onSelectionChange() {
  drawSelection();
  writeAddress();
}

// Select a quantity and optionally a step, and scroll to their curves.
function jumpTo(quantity, step) {
  selectQuantity(quantity);
  if (step !== undefined) $("slider").value = indexAtStep(allSteps, Number(step));
  onSelectionChange();
  $("explore").scrollIntoView();
}

function setUpControls() {
  const groups = { "The model": Object.values(data.scores), Main: data.main, Others: data.others };
  for (const [label, names] of Object.entries(groups).filter(([, each]) => each.length)) {
    $("quantity").append(htmlElement("optgroup", { label }, ...names.map((name) => new Option(name, name))));
  }
  $("layer").append(new Option(hasSeveralRuns ? "each run's features" : "the features", FEATURES), new Option("the layer with the most", LARGEST));
  data.layers.forEach(([name, shortName], index) => {
    $("layer").append(htmlElement("option", { value: index, title: name }, name.length > 32 ? shortName : name));
  });
  $("map-run").append(...data.runs.flatMap((run, index) => (run.stages.latest.map ? [new Option(run.name, index)] : [])));
  $("map-run").hidden = !hasSeveralRuns;
  Object.assign($("slider"), { max: allSteps.length - 1, disabled: allSteps.length < 2 });
  $("slider").oninput = () => {
    drawCurves();
    markFixedSteps();
  };
  for (const id of ["layer", "slider", "logarithmic", "all-layers", "comparison", "map-run"]) $(id).onchange = onSelectionChange;
  $("quantity").onchange = () => {
    selectQuantity(selectedQuantity());
    onSelectionChange();
  };
  $("runs").addEventListener("runschange", onSelectionChange);
  window.onhashchange = () => {
    readAddress();
    drawSelection();
  };
}

// Make the findings, the differences between runs and the overview's cards jump to their curves.
function setUpLinks() {
  for (const button of document.querySelectorAll("button[data-layer]")) {
    const { run, kind, quantity, layer, step } = button.dataset;
    button.onclick = (event) => {
      event.preventDefault(); // In a summary, it would also fold the details.
      if (run !== undefined) selectOption($("map-run"), data.runs.indexOf(runNamed(run)));
      selectLayer(layer);
      jumpTo(quantity ?? lookUp(QUANTITY_OF_FINDING, kind) ?? "knn_accuracy", step);
    };
  }
  for (const card of $("overview").children) {
    card.onclick = () => {
      selectLayer("");
      if (data.atTheirLargest.includes(card.dataset.quantity)) $("layer").value = LARGEST;
      jumpTo(exploredAs(card.dataset.quantity));
    };
  }
}

// Return a promise that resolves once the browser has painted its next frame.
const nextFrame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

async function setUpPage() {
  setUpControls();
  setUpLinks();
  readAddress();
  // The curves are painted before the charts further down are drawn, so that they appear sooner.
  explainQuantity();
  drawCurves();
  await allDrawn();
  await nextFrame();
  performance.mark("painted"); // For benchmarks/page.py.
  drawLayerSections();
  await allDrawn();
  await nextFrame();
  document.body.dataset.ready = "true";
}

setUpPage();
