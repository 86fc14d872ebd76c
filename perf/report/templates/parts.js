// The page's state, which is its address, and the parts that views are built from.
// Text from results only ever becomes text nodes.
"use strict";

const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function address(changes) {
  const entries = Object.entries({ ...state(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

const viewAddress = (view, rest) => address({ view, key: "", sort: "", open: "", ...rest });

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") node[name] = value;
    else if (value !== null && value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const note = (text) => element("p", null, text);
const section = (title, about, ...body) =>
  element("section", null, element("h2", null, title), about && note(about), ...body);

function grouped(items, labelOf) {
  const groups = new Map();
  for (const item of items) groups.set(labelOf(item), [...(groups.get(labelOf(item)) ?? []), item]);
  return groups;
}

const digits = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });
const times = (value) => (value < 0.1 ? `${digits(value)}x` : `${value.toFixed(2)}x`);
const seconds = (value) =>
  value >= 1 ? `${digits(value)} s` : value >= 1e-3 ? `${digits(value * 1e3)} ms` : `${digits(value * 1e6)} µs`;
const geometricMean = (values) => Math.exp(values.reduce((sum, x) => sum + Math.log(x), 0) / values.length);

/** The exact value behind a cell's rounded text, or null if it is no figure. */
const valueOf = (row, column) => row.cells[column][2] ?? null;
const isNumeric = (rows, column) => rows.some((row) => valueOf(row, column) !== null);

/** In a column of figures, cells without one come last in either direction. */
function sorted(rows, column, direction) {
  const sign = direction === "ascending" ? 1 : -1;
  const byText = (a, b) => sign * a.cells[column][1].localeCompare(b.cells[column][1], "en", { numeric: true });
  const byValue = (a, b) => {
    const [x, y] = [valueOf(a, column), valueOf(b, column)];
    return x === null || y === null ? (x === null) - (y === null) : sign * (x - y);
  };
  return [...rows].sort(isNumeric(rows, column) ? byValue : byText);
}

/** Sorting can merge a table's folds into one. The pressed heading keeps its place on screen, and the focus. */
function sortBy(button, sort, mergedId) {
  const [top, left] = [button.getBoundingClientRect().top, button.closest(".scroll").scrollLeft];
  change({ sort });
  const heading = document.getElementById(button.id) ?? document.getElementById(mergedId);
  heading.closest(".scroll").scrollLeft = left;
  scrollBy(0, heading.getBoundingClientRect().top - top);
  heading.focus({ preventScroll: true });
  heading.scrollIntoView({ block: "nearest", inline: "nearest" });
}

const TONES = new Map([
  ...["met", "faster", "fixed", "ahead"].map((word) => [word, "good"]),
  ...["missed", "slower", "broken", "behind", "wrong", "failed"].map((word) => [word, "bad"]),
]);

function cell(row, [heading, text], index, isNumber) {
  const tone = TONES.get(heading === "Speed-up" ? row.standing : index && text);
  const width = index && (text.length > 40 ? "long" : isNumber && "short");
  const parts = index ? [text] : text.split(/(?<=\/)|(?=[@:])/).flatMap((part) => [part, element("wbr")]);
  const shown = index === 0 && row.link ? element("a", { href: row.link }, parts) : parts;
  return element("td", { class: [tone, width, isNumber && "number"].filter(Boolean).join(" ") }, shown);
}

/** Rows have `cells`, each a heading, a text and a value. A table that overflows scrolls, by keyboard too. */
function table(id, rows, part = "") {
  const [sortedId, column, direction] = (state().sort ?? "").split("~");
  const isSorted = sortedId === id && column in rows[0].cells && Number.isInteger(+column);
  const numeric = rows[0].cells.map((_, i) => i > 0 && isNumeric(rows, i));
  const headings = rows[0].cells.map(([heading], i) => {
    const current = isSorted && +column === i ? direction : null;
    const sort = [id, i, current === "ascending" ? "descending" : "ascending"].join("~");
    const onclick = () => sortBy(button, sort, `sort-${id}--${i}`);
    const button = element("button", { id: `sort-${id}-${part}-${i}`, onclick }, heading);
    return element("th", { scope: "col", "aria-sort": current, class: numeric[i] && "number" }, button);
  });
  const body = (isSorted ? sorted(rows, +column, direction) : rows).map((row) =>
    element("tr", null, row.cells.map((each, i) => cell(row, each, i, numeric[i]))),
  );
  const parts = [element("thead", null, element("tr", null, headings)), element("tbody", null, body)];
  const region = { class: "scroll", role: "region", "aria-label": `Table of ${id}`, tabindex: 0 };
  return element("div", region, element("table", { "data-table": id }, parts));
}

const FEW_ROWS = 25;

/** Many rows are folded by family. Timings unfold when they are sorted, to rank them all. */
function foldedTable(id, rows, summarise, none) {
  if (!rows.length) return note(none);
  const groups = grouped(rows, (row) => row.family);
  const isRanked = ["workloads", "improved"].includes(id) && state().sort?.startsWith(`${id}~`);
  if (rows.length <= FEW_ROWS || groups.size === 1 || isRanked) return table(id, rows);
  return [...groups].map(([family, members]) =>
    fold(`${id}.${family}`, [family, element("span", null, summarise(members))], table(id, members, family)),
  );
}

/** A section that opens and closes. The address lists the open ones. */
function fold(id, summary, body) {
  const opened = () => (state().open ?? "").split("~").filter(Boolean);
  const ontoggle = ({ target }) => {
    if (!target.isConnected) return;
    const open = [...opened().filter((each) => each !== id), ...(target.open ? [id] : [])];
    history.replaceState(history.state, "", address({ open: open.join("~") }));
  };
  const open = opened().includes(id) ? "" : null;
  return element("details", { open, ontoggle }, element("summary", null, summary), body);
}

function tally(rows, field, words) {
  const counts = words.map((word) => [word, rows.filter((row) => row[field] === word).length]);
  return counts.filter(([, count]) => count).map(([word, count]) => `${count} ${word}`).join(", ");
}

const only = (row, ...headings) => ({ ...row, cells: row.cells.filter(([name]) => headings.includes(name)) });
const without = (row, heading) => ({ ...row, cells: row.cells.filter(([name]) => name !== heading) });
