"use strict";
// What the reader has selected: the quantity, the layer and the step, and each run's table of that quantity.

// The values of the layer menu's entries for a layer that each run has its own of. The others are indices into `layerChoices`.
const FEATURES = "features";
const LARGEST = "largest";

const layerChoices = families.flatMap((family) => family.layers.map((name) => ({ name, family })));
const allSteps = unique(data.runs.flatMap((run) => run.steps)).sort((a, b) => a - b);

const selectedQuantity = () => $("quantity").value;
const chosenLayer = () => layerChoices[$("layer").value];
const selectedStep = () => allSteps[Number($("slider").value)];
// The model's own score belongs to no layer, so its table has a single column.
const isScore = (quantity) => Object.values(data.scores).includes(quantity);

// Return a run's table of one quantity, with a row for each stored step and a column for each layer, or undefined.
// A table is decoded at its first use, so that the page opens fast.
function quantityTable(run, quantity) {
  const table = lookUp(run.quantities, quantity);
  if (table && !table.rows) {
    const width = isScore(quantity) ? 1 : run.layers.length;
    const values = decodeFloats(table.values);
    const errors = table.errors && decodeFloats(table.errors);
    const rowsOf = (flat) => table.steps.map((_, index) => flat.subarray(index * width, (index + 1) * width));
    table.steps = run.steps.filter((_, index) => index % table.stride === 0 || index === run.steps.length - 1);
    table.rows = rowsOf(values);
    table.errorRows = errors && rowsOf(errors);
    table.extent = extent(errors ? bandEdges(values, errors).flat() : values);
  }
  return table;
}

const selectedTable = (run) => quantityTable(run, selectedQuantity());
const controlTable = (run) => quantityTable(run, `${selectedQuantity()}_control`);

// Return the index of the last of `steps` that is not after `step`, or 0 if all are.
const indexAtStep = (steps, step) => Math.max(0, steps.findLastIndex((candidate) => candidate <= step));
const selectedRowIndex = (table) => indexAtStep(table.steps, selectedStep());

// Return the column of a row's largest value outside the inputs, as the overview takes it, or -1.
function largestColumn(run, row) {
  let largest = -1;
  row.forEach((value, column) => {
    if (!Number.isNaN(value) && !run.inputs.includes(run.layers[column]) && !(row[largest] >= value)) largest = column;
  });
  return largest;
}

// Return a run's selected layer at a step, or undefined if that is a layer of another family.
function selectedLayer(run, step = selectedStep()) {
  const table = selectedTable(run);
  if ($("layer").value === LARGEST && table && !isScore(selectedQuantity())) {
    return run.layers[largestColumn(run, table.rows[indexAtStep(table.steps, step)])] ?? run.features;
  }
  if (!chosenLayer()) return run.features;
  return chosenLayer().family === run.family ? chosenLayer().name : undefined;
}

// The layer of the charts that do not follow the slider.
const lastLayer = (run) => selectedLayer(run, Infinity);

// Return the column to read in one row of the selected table, or -1 if the run lacks the selected layer.
function selectedColumn(run, row) {
  if (isScore(selectedQuantity())) return 0;
  return $("layer").value === LARGEST ? largestColumn(run, row) : run.layers.indexOf(selectedLayer(run));
}

// Select a layer by its name, in the family of `run` if one is given. Without a name, select each run's features.
function selectLayer(name, run) {
  const sharedFeatures = families.length === 1 ? unique(data.runs.map((each) => each.features)) : [];
  const wanted = name || (sharedFeatures.length === 1 ? sharedFeatures[0] : null);
  const index = layerChoices.findIndex((choice) => choice.name === wanted && (!run || choice.family === run.family));
  $("layer").value = index >= 0 ? index : FEATURES;
}
