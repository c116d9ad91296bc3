"use strict";
// What a reader can do with a chart: point at it, zoom into it and save it.

const HOVER_PIXELS = 24;
const PICTURE = { margin: 12, lineHeight: 19, font: "13px system-ui, sans-serif", titleFont: "bold 15px system-ui, sans-serif" };

function pixelsOf({ view: { frame } }, trace, index) {
  return [frame.x_scale.compute(trace.x[index]), frame.y_scale.compute(trace.y[index])];
}

// Return the trace and the index of the point nearest to the pointer, or null if none is close.
// Bokeh's own hover tool lists every point under the pointer, which on a long curve is dozens.
function nearestPoint(chart, { clientX, clientY }) {
  const box = chart.container.getBoundingClientRect();
  let nearest = null;
  let nearestDistance = HOVER_PIXELS;
  for (const trace of chart.view ? chart.traces.filter(({ describe }) => describe) : []) {
    for (const index of trace.x.keys()) {
      const [x, y] = pixelsOf(chart, trace, index);
      const distance = Math.hypot(box.left + x - clientX, box.top + y - clientY);
      if (distance <= nearestDistance) [nearest, nearestDistance] = [{ trace, index }, distance];
    }
  }
  return nearest;
}

// Show the tooltip of the point that was last pointed at, from the chart's present traces, or hide it if that is gone.
async function refreshTooltip(chart) {
  const { tooltip, container, pointed } = chart;
  const trace = chart.traces.find(({ key, describe }) => describe && key === pointed?.key);
  const isThere = trace && trace.x[pointed.index] === pointed.x && Number.isFinite(trace.y[pointed.index]);
  tooltip.textContent = isThere ? trace.describe(pointed.index) : "";
  tooltip.hidden = !tooltip.textContent;
  if (tooltip.hidden) return;
  await chart.drawn;
  await chart.view.ready;
  const [x, y] = pixelsOf(chart, trace, pointed.index);
  // The tooltip opens towards the middle, so that it stays inside the chart.
  const horizontal = x > container.clientWidth / 2 ? `right: ${10 + container.clientWidth - x}px` : `left: ${10 + x}px`;
  tooltip.style = `${horizontal}; top: ${Math.max(0, Math.min(y + 12, container.clientHeight - 40))}px`;
}

function pointAt(chart, point) {
  chart.pointed = point && { key: point.trace.key, index: point.index, x: point.trace.x[point.index] };
  refreshTooltip(chart);
}

function addPointing(chart) {
  const { container } = chart;
  chart.tooltip = htmlElement("div", { className: "tip", hidden: true });
  container.append(chart.tooltip);
  // A finger leaves the chart at the end of every tap, so only a mouse's moves count.
  container.onpointermove = (event) => event.pointerType === "mouse" && pointAt(chart, nearestPoint(chart, event));
  container.onpointerleave = (event) => event.pointerType === "mouse" && pointAt(chart, null);
  container.onpointerdown = (down) => {
    container.onpointerup = (up) => {
      if (Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > 8) return; // A drag, as for zooming.
      const point = nearestPoint(chart, up);
      pointAt(chart, point);
      if (point) chart.onPick?.(point.trace, point.index);
    };
  };
}

document.addEventListener("pointerdown", ({ target }) => {
  for (const chart of charts.values()) {
    if (chart.pointed && !chart.container.contains(target)) pointAt(chart, null);
  }
});

// Dragging zooms only after a press of the button, since on a phone it would else keep the page from scrolling.
function setZooming(chart, isZooming) {
  chart.zoomTool.active = isZooming;
  chart.container.classList.toggle("zooming", isZooming);
  chart.container.parentElement.querySelector(".zoom").textContent = isZooming ? "Drag a box, or reset" : "Zoom";
}

function resetZoom(chart) {
  const [[left, right], [bottom, top]] = chart.wholeRanges;
  chart.figure.x_range.setv({ start: left, end: right });
  chart.figure.y_range.setv({ start: bottom, end: top });
  setZooming(chart, false);
}

// Break a text into lines that fit `width` in the context's font.
function wrappedLines(context, text, width) {
  const lines = [""];
  for (const word of text.match(/\S{1,24}\s*/g) ?? []) {
    if (context.measureText(lines.at(-1) + word).width > width) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines.filter(Boolean);
}

// Return the texts that a saved picture needs in order to stand alone, each with its font and perhaps a colour.
function pictureTexts(chart) {
  const textOf = (selector) => chart.container.parentElement.querySelector(selector)?.textContent ?? "";
  const runs = unique(chart.traces.map(({ run }) => run).filter(Boolean));
  return [
    { text: textOf("h3"), font: PICTURE.titleFont },
    { text: textOf(".shows") },
    ...runs.map((run) => ({ text: hasSeveralRuns ? `${run.number}: ${run.name}` : run.name, colour: chart.legend ? undefined : run.colour })),
    ...(chart.legend ?? []),
    { text: textOf("[id$=-key]") },
  ];
}

function drawPicture(chart) {
  const { margin, lineHeight } = PICTURE;
  const { clientWidth: width, clientHeight: height } = chart.container;
  const canvas = htmlElement("canvas", {});
  const context = canvas.getContext("2d");
  const lines = pictureTexts(chart).flatMap(({ text, colour, font = PICTURE.font }) => {
    context.font = font;
    return wrappedLines(context, text, width - 20).map((line) => ({ line, colour, font }));
  });
  const top = margin + lineHeight * lines.length;
  const scale = Math.max(2, devicePixelRatio);
  Object.assign(canvas, { width: scale * (width + 2 * margin), height: scale * (top + height + margin) });
  context.scale(scale, scale);
  context.fillStyle = "#fff";
  context.fillRect(0, 0, canvas.width, canvas.height);
  lines.forEach(({ line, colour, font }, index) => {
    const baseline = margin + lineHeight * index + 13;
    context.fillStyle = colour ?? "#fff";
    context.fillRect(margin, baseline - 10, 12, 11);
    Object.assign(context, { font, fillStyle: "#1c1c1c" });
    context.fillText(line, margin + (colour ? 18 : 0), baseline);
  });
  context.drawImage(chart.view.export("png", true).canvas, margin, top, width, height);
  return canvas;
}

function savePicture(chart) {
  const [title, shows, firstRun] = pictureTexts(chart).map(({ text }) => text);
  const name = [hasSeveralRuns ? "runs" : firstRun, title, shows].join(" ").replace(/[^\p{L}\p{N}_.=]+/gu, "-").slice(0, 120);
  htmlElement("a", { href: drawPicture(chart).toDataURL("image/png"), download: `${name.replace(/[-.]+$/, "")}.png` }).click();
}

function addTools(chart) {
  const section = chart.container.parentElement;
  chart.zoomTool = new Bokeh.BoxZoomTool();
  chart.figure.add_tools(chart.zoomTool);
  chart.figure.toolbar.active_drag = null;
  section.querySelector(".zoom").onclick = () => (chart.zoomTool.active ? resetZoom(chart) : setZooming(chart, true));
  section.querySelector(".save").onclick = () => savePicture(chart);
  addPointing(chart);
}
