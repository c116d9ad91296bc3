"use strict";
// The controls of an audit: its threshold, the list of samples to drop, and enlarged pictures.
// It needs no other script, since a page may have no charts.
{
  const COLUMNS = ["split", "index", "file", "reason"];

  // As `csv_text` in files.py, this keeps a spreadsheet from running a name as a formula.
  const csvCell = (value) => {
    if (typeof value !== "string") return value;
    return `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  };

  const download = (drops) => {
    const lines = [COLUMNS, ...drops.map((drop) => COLUMNS.map((column) => csvCell(drop[column])))];
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob(lines.map((cells) => `${cells.join(",")}\r\n`), { type: "text/csv" }));
    link.download = "drop.csv";
    link.click();
  };

  const describe = (drops) => {
    const counts = new Map();
    for (const { reason } of drops) counts.set(reason, (counts.get(reason) ?? 0) + 1);
    const parts = [...counts].sort().map(([reason, count]) => `${reason} ${count}`);
    const noun = (drops.some((drop) => drop.file) ? "file" : "sample") + (drops.length === 1 ? "" : "s");
    return drops.length ? `${drops.length} ${noun} to drop: ${parts.join(", ")}` : "Nothing to drop";
  };

  for (const panel of document.querySelectorAll(".cleaning")) {
    // Each says at which thresholds it holds. cleaning.py has the rules.
    const all = JSON.parse(panel.querySelector("script").textContent);
    const slider = panel.querySelector("input");
    const dropped = () => {
      const threshold = slider?.valueAsNumber ?? 1;
      return all.filter(({ start, end }) => start <= threshold && threshold < end);
    };
    const update = () => {
      if (slider) panel.querySelector("output").textContent = slider.valueAsNumber.toFixed(2);
      panel.querySelector("p").textContent = describe(dropped());
    };
    slider?.addEventListener("input", update);
    panel.querySelector(".download").addEventListener("click", () => download(dropped()));
    update();
  }

  const dialog = document.getElementById("enlarged");
  dialog.addEventListener("click", () => dialog.close());
  for (const button of document.querySelectorAll(".enlarge")) {
    button.addEventListener("click", () => {
      const sample = button.parentElement;
      const place = [...sample.parentElement.children].indexOf(sample);
      const file = sample.closest(".card").querySelectorAll(".files li")[place];
      dialog.querySelector("div").replaceChildren(button.firstElementChild.cloneNode());
      dialog.querySelector("p").textContent = [sample.querySelector("b").textContent, file?.textContent].filter(Boolean).join(": ");
      dialog.showModal();
    });
  }
}
