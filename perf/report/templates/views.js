// The views, and the loop that draws the one that the address names.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const STANDINGS = ["broken", "behind", "level", "ahead", "no rival"];
const VERDICTS = ["met", "missed", "not measured"];
const CHANGES = ["broken", "slower", "faster", "fixed", "too noisy", "drift", "same", "not compared"];
const SHORTLIST = 6;

const hardware = () => DATA.hardware.find(({ name }) => name === state().hardware) ?? DATA.hardware[0];

/** The rows that pass the filters. Those of a workload that was timed here link to it. */
function filtered(rows) {
  const { family, dtype, find = "" } = state();
  const timed = new Set(hardware().workloads.map(({ key }) => key));
  return rows
    .filter((row) => (!family || row.family === family) && (!dtype || row.dtype === dtype))
    .filter((row) => row.key.toLowerCase().includes(find.trim().toLowerCase()))
    .map((row) => ({ ...row, link: timed.has(row.key) && viewAddress("workload", { key: row.key }) }));
}

const contests = () => filtered(hardware().workloads).filter(({ family }) => family !== "host");
const speedups = (rows) => rows.map((row) => row.speedup).filter(Boolean);

function standing(rows) {
  const mean = speedups(rows).length ? `${times(geometricMean(speedups(rows)))}; ` : "";
  return mean + tally(rows, "standing", STANDINGS);
}

/** Each workload against its previous measurement, or against the chosen run. The worst come first. */
function changes() {
  const since = hardware().runs.findIndex(({ label }) => label === state().since);
  const rows = filtered(hardware().workloads).flatMap((row) => {
    const earlier = row.history.filter((point) => point.change && (since < 0 || point.run === since));
    return earlier.length ? [{ ...row, ...earlier.at(-1).change }] : [];
  });
  const size = (row) => Math.abs(Math.log(row.ratio ?? 1));
  return rows.sort((a, b) => CHANGES.indexOf(a.verdict) - CHANGES.indexOf(b.verdict) || size(b) - size(a));
}

const isChange = (row) => CHANGES.indexOf(row.verdict) < 4;
const card = (view, title, figure, about, tone) =>
  element("a", { class: "card", href: viewAddress(view) }, title, element("b", { class: tone }, figure), about);

function cards(rows, changed) {
  const targets = filtered(hardware().targets);
  const count = (items, field, ...words) => items.filter((item) => words.includes(item[field])).length;
  const mean = speedups(rows).length && geometricMean(speedups(rows));
  const broken = count(filtered(hardware().workloads), "standing", "broken");
  const [met, judged] = [count(targets, "verdict", "met"), count(targets, "verdict", "met", "missed")];
  const worse = count(changed, "verdict", "slower", "broken");
  const script = rows.filter((row) => row.script);
  const [ours, theirs] = [0, 1].map((i) => script.reduce((sum, row) => sum + row.script[i], 0));
  const toneOf = (speedup) => (speedup >= 1 ? "good" : "bad");
  return element(
    "div",
    { class: "cards" },
    script.length > 0 &&
      card("workloads", "Your script's calls, wall time", times(theirs / ours),
        `${seconds(ours)}, where the best rivals take ${seconds(theirs)}`, toneOf(theirs / ours)),
    card("workloads", "Speed-up, geometric mean", mean ? times(mean) : "-",
      tally(rows, "standing", STANDINGS.slice(1)) || "nothing was timed", mean && toneOf(mean)),
    card("workloads", "Wrong or failed", String(broken), "in their latest run", broken && "bad"),
    card("targets", "Targets met", judged ? `${met} of ${judged}` : "-", tally(targets, "verdict", VERDICTS.slice(1))),
    card("changes", "Got worse", changed.length ? String(worse) : "-",
      tally(changed, "verdict", CHANGES) || "nothing was timed twice", worse && "bad"),
  );
}

function brokenSection() {
  const rows = filtered(hardware().workloads).filter((row) => row.standing === "broken");
  const cells = (row) => [["Workload", row.key], ...only(row, "tkernels").cells, ["Cause", row.note]];
  const about = "These have no time, and count in no mean.";
  return rows.length > 0 && section("Wrong or failed", about, table("broken", rows.map((row) => ({ ...row, cells: cells(row) }))));
}

function overview() {
  const [rows, changed] = [contests(), changes()];
  const timed = rows.filter((row) => row.speedup);
  const behind = timed.filter((row) => row.standing === "behind");
  const slowest = (behind.length ? behind : [...timed]).sort((a, b) => a.speedup - b.speedup).slice(0, SHORTLIST);
  const byFamily = grouped(timed, (row) => row.family);
  const groups = byFamily.size > 1 ? byFamily : grouped(timed, (row) => row.operator);
  const notable = changed.filter(isChange).slice(0, SHORTLIST);
  const unchanged = changed.length ? `None beyond the noise: ${tally(changed, "verdict", CHANGES)}.` : "Nothing was timed twice.";
  const none = () => note("No workload that matches was timed beside a rival.");
  return [
    cards(rows, changed),
    brokenSection(),
    element(
      "div",
      { class: "columns" },
      section(behind.length ? "Furthest behind" : "Least ahead", "",
        slowest.length ? table("behind", slowest.map((row) => only(row, "Workload", "Speed-up", "Best rival"))) : none()),
      section("What changed", "",
        notable.length ? table("changed", notable.map((row) => only(row, "Workload", "Verdict", "New time over old"))) : note(unchanged)),
    ),
    section("Where we stand", "A dot is a workload. Right of the line, tkernels is the fastest.",
      timed.length ? speedupChart(groups) : none()),
  ];
}

function workloads() {
  const costs = filtered(hardware().workloads).filter(({ family }) => family === "host");
  const { script } = hardware();
  const clock = hardware().isGpu ? "device" : "wall";
  return [
    brokenSection(),
    script && (state().family ?? "script") === "script" && !state().dtype && !state().find &&
      section("Your script's calls", `Added up in wall time, as timed at ${script.label}.`, table("script", script.rows)),
    section("Against the best rival", `Median ${clock} time for one call.`,
      foldedTable("workloads", contests(), standing, "No workload that matches was timed.")),
    costs.length > 0 &&
      section("Host cost", "The Python side of a GPU call. Its yardstick does other work, so it is no rival.", table("host", costs)),
  ];
}

function workload() {
  const row = hardware().workloads.find(({ key }) => key === state().key);
  if (!row) return section(state().key ?? "No workload", "It was not timed on this hardware.");
  const targets = hardware().targets.filter(({ key }) => key === row.key);
  return [
    section(row.key, row.about, table("contenders", row.contenders.map((cells) => ({ cells })))),
    targets.length > 0 && section("Targets", "", table("targets", targets.map((x) => only(x, "Target", "Verdict", "Measured")))),
    section("History", "", row.history.some((x) => x.seconds) && historyChart(row.history), table("history", row.history)),
  ];
}

function curves() {
  const figures = filtered(hardware().curves).map((curve) => {
    const rates = (i) => curve.series.map(([name, values]) => [name, values[i] ? `${digits(values[i] / 1e9)} GB/s` : "-"]);
    const rows = curve.sizes.map((size, i) => ({ cells: [["Size", size.toLocaleString("en")], ...rates(i)] }));
    return section(curve.key, "", curveChart(curve), fold(curve.key, "Values", table(curve.key, rows)));
  });
  if (!figures.length) return section("Throughput", "No workload that matches was timed at two sizes or more.");
  return [note("Bytes of inputs and results, over the median time."), element("div", { class: "columns" }, figures)];
}

function changesView() {
  const rows = changes();
  const [moved, rest] = [rows.filter(isChange), rows.filter((row) => !isChange(row))];
  const summarise = (members) => tally(members, "verdict", CHANGES);
  const since = element("select", { id: "since", onchange: ({ target }) => change({ since: target.value }) });
  fill(since, hardware().runs.slice(0, -1).map(({ label }) => label).reverse(), state().since, "each workload's previous run");
  return [
    section("What changed", "By the rules of perf compare: the rivals are the control, and noise is not a change.",
      element("p", null, element("label", null, "Since", since)),
      foldedTable("changed", moved, summarise, rows.length ? "Nothing moved beyond the noise." : "Nothing that matches was timed twice.")),
    rest.length > 0 && section("The rest", summarise(rest), foldedTable("unchanged", rest, summarise)),
    section("Runs", "", table("runs", [...hardware().runs].reverse())),
  ];
}

function targets() {
  const rows = filtered(hardware().targets);
  const order = (row) => ["missed", "met", "not measured"].indexOf(row.verdict);
  const summarise = (members) => tally(members, "verdict", VERDICTS);
  const about = hardware().isGpu ? "In device time unless stated, against rivals of the same run." : "The targets are set for a GPU.";
  return section("Speed targets", `${about} ${summarise(rows)}`,
    foldedTable("targets", rows.sort((a, b) => order(a) - order(b)), summarise, "No target matches."));
}

function counts() {
  const { tritons, figures, work, limits } = DATA.static;
  const [many, none] = [(rows) => `${rows.length} workloads`, "No workload matches."];
  return [
    section("Limits", `The worst under Triton ${tritons.join(" and ")}.`,
      foldedTable("limits", filtered(limits), (rows) => tally(rows, "verdict", VERDICTS), none)),
    section("Launches and machine code", `Triton ${tritons[0]}. What binds is a model's guess.`,
      foldedTable("figures", filtered(figures), many, none)),
    section("Counted work", "The compiled kernels, run on the CPU. The floor is the sectors of the inputs and results.",
      foldedTable("work", filtered(work), many, none)),
  ];
}

const VIEWS = new Map(Object.entries({ overview, workloads, curves, changes: changesView, targets, counts, workload }));

function notice(view) {
  const { isGpu, isH100, name } = hardware();
  if ((state().hardware ?? name) !== name) return `Nothing here was timed on ${state().hardware}. This is ${name}.`;
  if (view === "counts") return "Counted from code compiled for an H100, whichever hardware is chosen. None is a timing.";
  if (isGpu) return !isH100 && "The speed targets are set for an H100, so this card neither meets nor misses them.";
  const others = DATA.hardware.some((each) => each.isGpu) ? "" : "No GPU has been timed. ";
  return `${others}This is the CPU path, which runs no kernel and says nothing of them.`;
}

/** A choice that the address names is kept, even if nothing has it. */
function fill(select, values, chosen, any) {
  const options = [...new Set([...values, chosen].filter(Boolean))].map((value) => new Option(value, value));
  select.replaceChildren(...(any ? [new Option(any, "")] : []), ...options);
  select.value = chosen ?? "";
}

function draw() {
  const { family, dtype, find = "" } = state();
  const view = VIEWS.has(state().view) ? state().view : "overview";
  const [focused, byId] = [document.activeElement.id, (id) => document.getElementById(id)];
  const known = (field) => [...hardware().workloads, ...DATA.static.figures].map((row) => row[field]).sort();
  fill(byId("hardware"), DATA.hardware.map(({ name }) => name), hardware().name);
  fill(byId("family"), known("family"), family, "all");
  fill(byId("dtype"), known("dtype"), dtype, "all");
  byId("find").value = find;
  const tabs = [...VIEWS.keys()].filter((name) => name !== "workload").map((name) => {
    const current = name === (view === "workload" ? "workloads" : view) ? "page" : null;
    const attributes = { id: `view-${name}`, href: viewAddress(name), "aria-current": current };
    return element("a", attributes, name[0].toUpperCase() + name.slice(1));
  });
  document.querySelector("nav").replaceChildren(...tabs);
  const main = document.querySelector("main");
  const warning = notice(view) && element("p", { class: "notice" }, notice(view));
  main.replaceChildren(...[warning, VIEWS.get(view)()].flat().filter(Boolean));
  drawCharts();
  if (focused) byId(focused)?.focus();
  return main;
}

/** Changes the present view. Going to another is a link, which the back button undoes. */
function change(changes) {
  const regions = () => [...document.querySelectorAll(".scroll")];
  const scrolled = regions().map((region) => region.scrollLeft);
  history.replaceState(null, "", address(changes));
  draw();
  if (changes.sort) regions().forEach((region, i) => (region.scrollLeft = scrolled[i] ?? 0));
}

for (const control of document.querySelectorAll("search select, search input")) {
  control.oninput = () => {
    const isFilter = control.id !== "hardware";
    const leaves = isFilter && state().view === "workload" ? { view: "workloads", key: "" } : {};
    change({ [control.id]: control.value, ...leaves, ...(isFilter ? {} : { since: "" }) });
  };
}
window.onhashchange = () => {
  const main = draw();
  if (document.activeElement === document.body) main.focus({ preventScroll: true });
  scrollTo(0, history.state?.top ?? 0);
};
history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ top: scrollY }, ""), true);
draw();
