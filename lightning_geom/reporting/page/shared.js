"use strict";
// The data and helpers that all scripts of the page use. Names come from users, so they are added as text, never as HTML.

const $ = (id) => document.getElementById(id);
// Built by data.py.
const data = JSON.parse($("data").textContent);
// The first six are Okabe and Ito's, which readers with a colour deficiency can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c", "#8c564b", "#7f3fbf", "#8a9a00", "#e6194b", "#000000"];
const GOLDEN_ANGLE = 137.5;

// Return one of `count` distinct colours. Steps of the golden angle keep any number of hues apart.
function distinctColour(index, count) {
  return count <= COLOURS.length ? COLOURS[index] : `hsl(${Math.round(index * GOLDEN_ANGLE) % 360},65%,${35 + (index % 3) * 12}%)`;
}

// Format a number with at most `digits` significant digits.
const formatNumber = (value, digits) => (Number.isNaN(value) ? "n/a" : String(Number(value.toPrecision(digits))));

// Format a value down to the first digit of its standard error, or with `digits` significant digits if it has none.
function formatMeasured(value, error, digits) {
  return error > 0 ? value.toFixed(Math.max(0, -Math.floor(Math.log10(error)))) : formatNumber(value, digits);
}

// The same, followed by two standard errors.
const formatWithMargin = (value, error, digits) => formatMeasured(value, error, digits) + (error > 0 ? ` ± ${formatMeasured(2 * error, error)}` : "");

// Return the lower and the upper edge of a band of two standard errors.
const bandEdges = (values, errors) => [-2, 2].map((count) => Array.from(values, (value, index) => value + count * errors[index]));

// Return the [x, y] of the band's corners, around the points that have a value.
function bandOutline(x, y, errors) {
  const [lower, upper] = bandEdges(y, errors).map((edge) => edge.map((value, index) => [x[index], value]).filter(([, value]) => Number.isFinite(value)));
  return [...upper, ...lower.reverse()];
}

const levelText = ({ value, label }) => `${formatNumber(value, 2)} ${label}`;
// Of levels that read the same, one is kept. A quantity that has none gives null.
const distinctLevels = (levels) => [...new Map(levels.filter(Boolean).map((level) => [levelText(level), level])).values()];

const unique = (items) => [...new Set(items)];

// Return object[key], or undefined. Inherited properties are ignored, since a layer may be called "constructor".
const lookUp = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);

// Decode an array that `_encode_floats` in data.py encoded.
function decodeFloats(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Float32Array(bytes.buffer);
}

function htmlElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Return a patch of colour for a legend.
const swatch = (colour) => htmlElement("i", { style: `background:${colour}` });

// Return the lowest, the highest and the lowest positive of the finite values.
function extent(values) {
  let low = Infinity;
  let high = -Infinity;
  let lowestPositive = Infinity;
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
    if (value > 0) lowestPositive = Math.min(lowestPositive, value);
  }
  return { low, high, lowestPositive };
}

// Return where a value lies in an extent, from 0 at `low` to 1 at `high`.
const fractionOf = (value, { low, high }) => (high > low ? (value - low) / (high - low) : 0.5);
