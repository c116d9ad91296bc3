"use strict";
// What the page's scripts share. Names come from users, and go into the page as text nodes.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c", "#8c564b", "#7f3fbf", "#8a9a00"];
data.runs.forEach((run, k) => Object.assign(run, { colour: COLOURS[k % COLOURS.length], shown: true }));

const number = (value, digits) => (Number.isNaN(value) ? "n/a" : String(Number(value.toPrecision(digits))));
const own = (table, name) => (table && Object.hasOwn(table, name) ? table[name] : undefined);
const shownRuns = () => data.runs.filter((run) => run.shown);
const floats = (text) => new Float32Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const swatch = (colour, className = "") => element("i", { className, style: `background:${colour}` });

function extent(values) {
  let low = Infinity, high = -Infinity, positive = Infinity;
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
    if (value > 0) positive = Math.min(positive, value);
  }
  return { low, high, positive };
}

const share = (value, { low, high }) => (high > low ? (value - low) / (high - low) : 0.5);
