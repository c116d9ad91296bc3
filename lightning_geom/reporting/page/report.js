"use strict";
// Starts the page: it fills the controls, redraws when they change, and sets up the links within it.

// The quantity to show when a finding of each kind is clicked.
const QUANTITY_OF_FINDING = { non_finite: "rms", collapse: "participation_ratio", dead_units: "dead_units", scale: "scale",
  not_learning: "cka_to_start", input_scale: "rms", data_mismatch: "rms" };

function explainQuantity() {
  const { title, text, better } = data.explanations[selectedQuantity()] ?? {};
  $("explanation").replaceChildren(...(title ? [htmlElement("b", {}, `${title}. `), `${text} ${DIRECTIONS[better] ?? ""}`.trim()] : []));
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
  const names = byRun(shownRuns().filter(lastLayer), lastLayer);
  for (const heading of document.querySelectorAll(".layer-name")) heading.textContent = `at ${names}`;
  markFixedSteps();
  drawMaps();
  drawHistograms();
  drawAngles();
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

// Go to the curve of a quantity at a layer, as `selectLayer` takes it, and optionally at a step.
function goToCurve(quantity, { layer, run, step }) {
  goTo("time", () => {
    selectQuantity(quantity);
    selectLayer(layer, run);
    if (!layer && data.atTheirLargest.includes(quantity)) $("layer").value = LARGEST;
    if (run) selectOption($("map-run"), data.runs.indexOf(run));
    if (step !== undefined) $("slider").value = indexAtStep(allSteps, Number(step));
  });
}

function quantityOption(name) {
  const { title } = data.explanations[name];
  return new Option(isScore(name) || title === name ? title : `${title} (${name})`, name);
}

function layerOption({ name }, index) {
  return htmlElement("option", { value: index, title: name }, name.length > 32 ? new Map(data.layers).get(name) : name);
}

function setUpControls() {
  const groups = { "The model": Object.values(data.scores), Main: data.main, Others: data.others };
  for (const [label, names] of Object.entries(groups).filter(([, each]) => each.length)) {
    $("quantity").append(htmlElement("optgroup", { label }, ...names.map(quantityOption)));
  }
  $("layer").append(new Option(hasSeveralRuns ? "each run's features" : "the features", FEATURES), new Option("the layer with the most", LARGEST));
  for (const family of families) {
    const options = layerChoices.map(layerOption).filter((_, index) => layerChoices[index].family === family);
    const label = data.runs.filter((run) => run.family === family).map((run) => `${run.number}: ${run.name}`).join(", ");
    $("layer").append(...(families.length > 1 ? [htmlElement("optgroup", { label }, ...options)] : options));
  }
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
  window.onpopstate = ({ state }) => {
    readAddress();
    drawSelection();
    if (!state?.isVisited) followAddress(); // Else the browser returns to where the reader was.
  };
}

// Make the findings, the differences between runs and the overview's cards lead to their curves.
function setUpLinks() {
  for (const button of document.querySelectorAll("button[data-layer]")) {
    const { run, kind, quantity, layer, step } = button.dataset;
    const usual = (layer ? undefined : Object.values(data.scores)[0]) ?? "knn_accuracy";
    button.onclick = (event) => {
      event.preventDefault(); // In a summary, it would also fold the details.
      goToCurve(quantity ?? lookUp(QUANTITY_OF_FINDING, kind) ?? usual, { layer, run: runNamed(run), step });
    };
  }
  for (const card of cards()) card.onclick = () => goToCurve(exploredAs(card.dataset.quantity), {});
}

// Make the confused classes and the hardest samples lead to their points.
function setUpMistakes() {
  for (const button of $("mistakes").querySelectorAll("button")) {
    const { classes = "[]", row } = button.dataset;
    button.onclick = () => goTo("map-section", () => {
      // What is asked for must be in view, and the layer with the most of some quantity is seldom the one meant.
      for (const map of ["map-latest", "map-start"].map((id) => charts.get($(id))).filter(Boolean)) resetZoom(map);
      if ($("layer").value === LARGEST) selectLayer();
      chosenClasses = new Set(JSON.parse(classes));
      chooseRow(Number(row));
    });
    button.addEventListener("click", () => $("map-latest").scrollIntoView({ block: "nearest" }));
  }
  for (const button of document.querySelectorAll("#mistakes-line button, #to-mistakes")) button.onclick = () => goTo("mistakes");
  $("all-classes").onclick = () => {
    chosenClasses.clear();
    onSelectionChange();
  };
}

// Return a promise that resolves once the browser has painted its next frame.
const nextFrame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

async function setUpPage() {
  setUpControls();
  setUpLinks();
  setUpMistakes();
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
  followAddress();
  window.onscrollend = () => writeAddress();
  window.onresize = drawMaps;
  document.body.dataset.ready = "true";
}

setUpPage();
