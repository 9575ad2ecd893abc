"use strict";
const PAGE_ROWS = 60;
const PNG_WIDTH = 1200;
const COPIED_MS = 1500;
const FEWEST_FIGURES = 3;  // With room for fewer side by side, rows become cards.
const FIGURES_ON_CARD = 4;  // until it is opened

// After Back, a browser refills the controls late, and sends them no event.
function follow(controls, show) {
  for (const control of controls) control.addEventListener("input", show);
  addEventListener("pageshow", () => setTimeout(show));
  show();
}

function chooseViews(views) {
  const select = views.querySelector(":scope > select");
  if (!select) return;
  const show = () => views.querySelectorAll(".view").forEach((view, index) => {
    view.hidden = index !== select.selectedIndex;
  });
  follow([select], show);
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
  setTimeout(() => { button.textContent = "Copy"; }, COPIED_MS);
}

function compareCells(a, b, direction) {
  const [x, y] = [a.textContent, b.textContent];
  if (!x || !y) return !x - !y;  // empty cells stay last
  const difference = a.dataset.value - b.dataset.value;
  return direction * (isNaN(difference) ? x.localeCompare(y, "en", {numeric: true}) : difference);
}

function wordsOf(element) {
  return Object.entries(JSON.parse(element.dataset.words))
    .map(([key, values]) => [key.toLowerCase(), values.map(value => value.toLowerCase())]);
}

// Returns a test of a value. As in --where, a comma means "or", * is any text and 8k is 8192.
function equalTo(text) {
  const patterns = text.split(",").map(choice => choice
    .replace(/^(\d+)k$/, (_, count) => count * 1024)
    .replace(/[^\w*]/g, "\\$&").replace(/\*+/g, ".*"));
  const pattern = new RegExp(`^(${patterns.join("|")})$`);
  return value => value === text || pattern.test(value);
}

// Returns a test of a row's words. A word that is some row's whole value finds only that value,
// so that a name can be picked without the longer names that contain it.
function conditionOf(word, rows, shared) {
  const anywhere = test => words => words.some(([, values]) => values.some(test));
  const [, key, sign, wanted] = word.match(/^([^!=]+)(!?=)=?(.*)$/) ?? [];
  const whole = anywhere(key ? value => value === word : equalTo(word));  // A variant's name has an =.
  if (rows.some(whole)) return whole;
  if (!key) return anywhere(value => isNaN(value) && value.includes(word));
  const isKey = ([name]) => name === key || name.endsWith(`.${key}`);
  const test = anywhere(wanted ? equalTo(wanted) : () => true);
  return words => test([...shared, ...words].filter(isKey)) === (sign === "=");
}

// Shows as many whole columns as fit. A button turns to the others, so no figure is ever cut.
function fitColumns(table, turn) {
  const figures = [...table.tHead.querySelectorAll(".figure")].slice(1);  // The median always shows.
  const mark = (name, headings, isOn) => headings.forEach(({cellIndex}) => {
    for (const row of rows) row.cells[cellIndex].classList.toggle(name, isOn);
  });
  let rows = [], pages = [], page = 0;

  function show() {
    mark("turned", figures, true);
    mark("turned", pages[page] ?? [], false);
    const later = pages.slice(page + 1).flat().length;
    turn.hidden = pages.length < 2;
    turn.textContent = later ? `${later} more column${later > 1 ? "s" : ""} \u203a` : "\u2039 First columns";
  }

  function fit() {
    rows = [...table.querySelectorAll(":scope > :not([hidden], .beyond) > :first-child")];
    mark("minor", figures.slice(FIGURES_ON_CARD - 1), true);
    table.classList.add("wide");
    mark("turned", figures, false);
    table.style.width = "min-content";
    const widths = figures.map(heading => heading.getBoundingClientRect().width);
    const fixed = table.getBoundingClientRect().width - widths.reduce((a, b) => a + b, 0);
    const room = table.parentNode.clientWidth - Math.ceil(fixed);
    table.style.width = "";
    let used = 0;
    pages = [[]];
    figures.forEach((heading, index) => {
      if (used + widths[index] > room) {
        pages.push([]);
        used = 0;
      }
      pages.at(-1).push(heading);
      used += widths[index];
    });
    const isWide = room >= Math.max(0, ...widths) && (!pages[1] || pages[0].length + 1 >= FEWEST_FIGURES);
    table.classList.toggle("wide", isWide);
    if (!isWide) pages = [];
    page = Math.max(0, Math.min(page, pages.length - 1));
    show();
  }

  turn.addEventListener("click", () => { page = (page + 1) % pages.length; show(); });
  addEventListener("resize", fit);
  return fit;
}

function enliven(sheet) {
  const table = sheet.querySelector(".rows");
  const [search, status, more] = ["input", "select", ".more"].map(name => sheet.querySelector(name));
  const ranked = [...table.tBodies], shared = wordsOf(sheet);
  const words = new Map(ranked.map(body => [body, wordsOf(body)]));
  const fit = fitColumns(table, sheet.querySelector(".turn"));
  let ordered = ranked, limit = PAGE_ROWS;

  function show() {
    const typed = search.value.toLowerCase().replace(/\s*(!?=+|,)\s*/g, "$1").split(/\s+/);
    const conditions = [...typed, status.value && `status=${status.value}`]
      .filter(word => word && word !== "and")
      .map(word => conditionOf(word, [...words.values()], shared));
    let matches = 0;
    for (const body of ordered) {
      body.hidden = !conditions.every(holds => holds(words.get(body)));
      body.classList.toggle("beyond", !body.hidden && ++matches > limit);
    }
    more.hidden = matches <= limit;
    sheet.querySelector("output").value = `${matches} of ${ranked.length} rows.`;
    fit();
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
    if (row.parentNode === table.tHead) return target.closest("th") && sort(target.closest("th"));
    row.querySelector("button").ariaExpanded = row.parentNode.classList.toggle("open");
  });
  more.addEventListener("click", () => { limit *= 4; show(); });
  follow([search, status], show);
}

document.body.classList.add("live");
document.querySelectorAll(".views").forEach(chooseViews);
document.querySelectorAll(".sheet").forEach(enliven);
document.addEventListener("click", ({target}) => {
  if (target.dataset.save) savePlot(target.closest("figure"), target.dataset.save);
  if ("copy" in target.dataset) copyCommand(target);
});
