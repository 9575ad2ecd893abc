"use strict";
const PAGE_ROWS = 60;
const PNG_WIDTH = 1200;

function chooseViews(views) {
  const select = views.querySelector(":scope > select");
  if (!select) return;
  const show = () => views.querySelectorAll(".view").forEach((view, index) => {
    view.hidden = index !== select.selectedIndex;
  });
  select.addEventListener("change", show);
  show();
}

async function savePlot(figure, format) {
  const svg = figure.querySelector("svg");
  const text = new XMLSerializer().serializeToString(svg);
  let address = "data:image/svg+xml," + encodeURIComponent(text);
  if (format === "png") {
    const image = new Image();
    image.src = address;
    await image.decode();
    const canvas = document.createElement("canvas");
    canvas.width = PNG_WIDTH;
    canvas.height = PNG_WIDTH * svg.viewBox.baseVal.height / svg.viewBox.baseVal.width;
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    address = canvas.toDataURL("image/png");
  }
  const link = document.createElement("a");
  link.href = address;
  link.download = `${figure.dataset.name}.${format}`;
  link.click();
}

async function copyCommand(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);  // which is all that a page served without TLS can do
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(code.textContent);
  button.textContent = "Copied";
}

function compareCells(a, b, direction) {
  const [x, y] = [a.textContent, b.textContent];
  if (!x || !y) return !x - !y;  // empty cells stay last
  const difference = a.dataset.value - b.dataset.value;
  return direction * (isNaN(difference) ? x.localeCompare(y, "en", {numeric: true}) : difference);
}

// A number must be all of a numeric cell, or 128 would also find 1280.
function holds(cells, word) {
  return !word || cells.some(cell => isNaN(cell) ? cell.includes(word) : cell === word);
}

function enliven(sheet) {
  const table = sheet.querySelector(".rows");
  const [search, status, more] = ["input", "select", ".more"].map(name => sheet.querySelector(name));
  const ranked = [...table.tBodies];
  const words = new Map(ranked.map(body => [
    body, [...body.rows[0].querySelectorAll(".word")].map(cell => cell.textContent.toLowerCase()),
  ]));
  let ordered = ranked, limit = PAGE_ROWS;

  function show() {
    const wanted = search.value.toLowerCase().split(/\s+/);
    let matches = 0;
    for (const body of ordered) {
      const isWanted = [body.dataset.status, ""].includes(status.value)
        && wanted.every(word => holds(words.get(body), word));
      body.hidden = !isWanted || ++matches > limit;
    }
    more.hidden = matches <= limit;
    sheet.querySelector("output").value = `${Math.min(matches, limit)} of ${ranked.length} rows.`;
  }

  function sort(heading) {
    const next = {null: "ascending", ascending: "descending"}[heading.getAttribute("aria-sort")];
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    if (next) heading.setAttribute("aria-sort", next);
    const direction = {ascending: 1, descending: -1}[next];
    const cell = body => body.rows[0].cells[heading.cellIndex];
    ordered = next ? [...ranked].sort((a, b) => compareCells(cell(a), cell(b), direction)) : ranked;
    table.classList.toggle("sorted", Boolean(next));
    for (const body of ordered) table.append(body);
    show();
  }

  table.addEventListener("click", ({target}) => {
    const row = target.closest("tr");
    if (!row || row.closest(".details")) return;
    if (row.parentNode === table.tHead) return sort(target.closest("th"));
    row.querySelector("button").ariaExpanded = row.parentNode.classList.toggle("open");
  });
  for (const control of [search, status]) control.addEventListener("input", show);
  more.addEventListener("click", () => { limit *= 4; show(); });
  show();
}

document.body.classList.add("live");
document.querySelectorAll(".views").forEach(chooseViews);
document.querySelectorAll(".sheet").forEach(enliven);
document.addEventListener("click", ({target}) => {
  if (target.dataset.save) savePlot(target.closest("figure"), target.dataset.save);
  if ("copy" in target.dataset) copyCommand(target);
});
