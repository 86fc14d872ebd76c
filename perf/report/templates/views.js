// The views, and the loop that draws the one that the address names.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const STANDINGS = ["broken", "behind", "level", "ahead", "too noisy", "no rival", "not run"];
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
/** A target passes the filters if any of its workloads does, and is still judged on all of them. */
const filteredTargets = () => hardware().targets.filter(({ parts }) => filtered(parts).length);
const targetParts = () => hardware().targets.flatMap(({ parts }) => parts);
const speedups = (rows) => rows.map((row) => row.speedup).filter(Boolean);

function standing(rows) {
  const mean = speedups(rows).length ? `${times(geometricMean(speedups(rows)))}; ` : "";
  return mean + tally(rows, "standing", STANDINGS);
}

/** Each workload against the chosen run, or else against its own baseline. The worst come first. */
function changes() {
  const since = hardware().runs.findIndex(({ label }) => label === state().since);
  const rows = filtered(hardware().workloads).flatMap((row) => {
    const earlier = row.history.find((point) => (since < 0 ? point.isBaseline : point.run === since));
    return earlier?.change ? [{ ...row, ...earlier.change }] : [];
  });
  const size = (row) => Math.abs(Math.log(row.ratio ?? 1));
  return rows.sort((a, b) => CHANGES.indexOf(a.verdict) - CHANGES.indexOf(b.verdict) || size(b) - size(a));
}

const isChange = (row) => CHANGES.indexOf(row.verdict) < 4;
const isRegression = (row) => ["broken", "slower"].includes(row.verdict);
const card = (view, title, figure, about, tone) =>
  element("a", { class: "card", href: viewAddress(view) }, title, element("b", { class: tone }, figure), about);

function cards(rows, changed) {
  const targets = filteredTargets();
  const count = (items, field, ...words) => items.filter((item) => words.includes(item[field])).length;
  const mean = speedups(rows).length && geometricMean(speedups(rows));
  const broken = count(filtered(hardware().workloads), "standing", "broken");
  const worse = changed.filter(isRegression).length;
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
    card("targets", "Targets met", targets.length ? `${count(targets, "verdict", "met")} of ${targets.length}` : "-",
      tally(targets, "verdict", VERDICTS.slice(1))),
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
        notable.length ? table("changed", notable.map((row) => only(row, "Workload", "Verdict", "Began at", "New time over old"))) : note(unchanged)),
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
  const targets = targetParts().filter(({ key }) => key === row.key);
  return [
    section(row.key, row.about, table("contenders", row.contenders.map((cells) => ({ cells })))),
    targets.length > 0 && section("Targets", "", table("targets", targets.map((x) => only(x, "Target", "Verdict", "Measured")))),
    section("History", "", row.history.some((x) => x.seconds) && historyChart(row.history), table("history", row.history)),
  ];
}

function curves() {
  const figures = filtered(hardware().curves).map((curve) =>
    section(curve.key, "", curveChart(curve), fold(curve.key, "Values", table(curve.key, curve.rows))),
  );
  if (!figures.length) return section("Throughput", "No workload that matches was timed at two sizes or more.");
  const about = "Bytes of inputs and results, over the median time. A hollow point is too noisy to rely on, " +
    "and a red cross marks a size at which tkernels was wrong or failed.";
  return [note(about), element("div", { class: "columns" }, figures)];
}

function changesView() {
  const rows = changes();
  const worse = rows.filter(isRegression);
  const others = rows.filter((row) => !isRegression(row)).map((row) => without(row, "Began at"));
  const [better, rest] = [others.filter(isChange), others.filter((row) => !isChange(row))];
  const summarise = (members) => tally(members, "verdict", CHANGES);
  const since = element("select", { id: "since", onchange: ({ target }) => change({ since: target.value }) });
  fill(since, hardware().runs.slice(0, -1).map(({ label }) => label).reverse(), state().since, "the last good run");
  const about = "A regression stays here until it is undone. As in perf compare, the rivals are the control, " +
    "noise is not a change, and the times leave out rounds that were interrupted.";
  return [
    section("Got worse", about,
      element("p", null, element("label", null, "Since", since)),
      worse.length ? table("changed", worse) : note(rows.length ? "Nothing, beyond the noise." : "Nothing that matches was timed twice.")),
    better.length > 0 && section("Got better", "", foldedTable("improved", better, summarise)),
    rest.length > 0 && section("The rest", summarise(rest), foldedTable("unchanged", rest, summarise)),
    section("Runs", "", table("runs", [...hardware().runs].reverse())),
  ];
}

function targets() {
  const order = (row) => ["missed", "met", "not measured"].indexOf(row.verdict);
  const missedFirst = (rows) => rows.sort((a, b) => order(a) - order(b));
  const rows = missedFirst(filteredTargets());
  const timed = hardware().isGpu ? missedFirst(filtered(targetParts()).filter(({ link }) => link)) : [];
  const summarise = (members) => tally(members, "verdict", VERDICTS);
  const about = hardware().isGpu
    ? "In device time unless stated, against rivals of the same run. A target is met only if all its workloads meet it."
    : "The targets are set for a GPU.";
  return [
    section("Speed targets", `${about} ${summarise(rows)}`, foldedTable("targets", rows, summarise, "No target matches.")),
    timed.length > 0 &&
      section("The workloads behind them", "Those that were timed here.", foldedTable("parts", timed, summarise)),
  ];
}

function counts() {
  const { tritons, figures, work, limits } = DATA.static;
  const [many, none] = [(rows) => `${rows.length} workloads`, "No workload matches."];
  return [
    section("Limits", `The worst under Triton ${tritons.join(" and ")}.`,
      foldedTable("limits", filtered(limits), (rows) => tally(rows, "verdict", VERDICTS), none)),
    section("Launches and machine code", `Triton ${tritons[0]}. "Bound by" is a model's guess.`,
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

/** Sets the options of a menu. The chosen value is always among them, even if no workload has it. */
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
  if (focused) byId(focused)?.focus({ preventScroll: true });
  return main;
}

/** Redraws with a changed state. Unlike a link to another view, it adds no step for the back button. */
function change(changes) {
  history.replaceState(null, "", address(changes));
  draw();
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
