"use strict";
// The paper's charts of pairs at the chosen layer: histograms, and angles before and after.

function stageLines(read) {
  return shownRuns().flatMap((run) => Object.entries(run.stages).flatMap(([name, stage]) => {
    const label = name === "random" ? "random weights" : `step ${stage.step}`, isLatest = name === "latest";
    return read(run, stage, isLatest, (x, y) => line(run, x, y, label, { dash: DASHES[name], width: isLatest ? 2 : 1.3, size: 0 }));
  }));
}

function drawHistograms() {
  const kind = $("comparison").value, outline = (text) => {
    const [first, width, ...density] = floats(text);
    return [density.map((_, k) => first + k * width), density];
  };
  const traces = (name) => stageLines((run, stage, isLatest, make) => {
    const stored = own(stage.histograms, layerOf(run)), control = isLatest && own(stored, `${name}_control`);
    // Where the pairs are split by class, those panels say more.
    if (!own(stored, name) || own(stored, `${name}_inter`)) return [];
    return [...(control ? [line(run, ...outline(control), "permuted labels", PALE)] : []), make(...outline(stored[name]))];
  });
  const panels = [["closest other class", `closest_inter_${kind}`], ["farthest same class", `farthest_intra_${kind}`],
    ["pairs from different classes", `${kind}_inter`], ["pairs from one class", `${kind}_intra`], ["all pairs", kind]]
    .map(([title, name]) => [title, traces(name)]).filter(([, lines]) => lines.length);
  $("separation").hidden = !panels.some(([title]) => title === "closest other class");
  $("no-histograms").hidden = panels.length > 0;
  [...$("histograms").children].forEach((section, k) => { section.hidden = k >= panels.length; });
  const unchanged = kind.endsWith("ratio") ? 1 : 0;
  const { low, high } = extent([unchanged, ...panels.flatMap(([, lines]) => lines.flatMap((each) => each.x))]);
  const x = { range: padded(low, high), title: $("comparison").selectedOptions[0].text };
  panels.forEach(([title, lines], k) => {
    const [heading, target] = $("histograms").children[k].children, top = 1.05 * extent(lines.flatMap((each) => each.y)).high;
    heading.textContent = title;
    plotCurves(target, lines, { x, y: { range: [0, top], isHidden: true }, marks: [unchanged] });
  });
}

function drawAngles() {
  const traces = stageLines((run, stage, _, make) => {
    const stored = own(stage.angles, layerOf(run)), values = Array.from(stored ? floats(stored) : []), count = values.length / 3;
    return count ? [make(values.slice(0, count), values.slice(count, 2 * count))] : [];
  });
  $("angle-section").hidden = !traces.length;
  if (!traces.length) return;
  const [run] = shownRuns(), depth = Math.max(1, own(run.relus, layerOf(run)) ?? 1), theory = floats(data.theory[depth]);
  const angles = Array.from(theory, (_, k) => (k * Math.PI) / (theory.length - 1));
  const guide = (y, label, colour) => line({ colour }, angles, y, label, { width: 1, size: 0 });
  const top = 1.1 * extent([Math.PI / 2, ...traces.flatMap((trace) => trace.y)]).high;
  plotCurves($("angles"), [guide(angles, "unchanged", "#ccc"), guide(theory, `theory for ReLU depth ${depth}`, "#000"), ...traces], {
    x: { title: "angle in the reference (rad)", range: [0, Math.PI] },
    y: { title: "mean angle at the layer (rad)", range: [0, top] },
  });
}
