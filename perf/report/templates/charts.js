// The charts, by Chart.js. Each shows its values on hover or touch, and has a table of them nearby.
"use strict";

const COLOURS = { ours: "#0072b2", good: "#0b8a4a", bad: "#c8372d", level: "#6b7580" };
const CROSSES = {
  label: "wrong or failed",
  showLine: false,
  pointStyle: "crossRot",
  pointRadius: 8,
  borderWidth: 3,
  borderColor: COLOURS.bad,
  clip: false,
};
const pendingCharts = [];

Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, color: "#56606c" });
Chart.defaults.font.family = "system-ui, sans-serif";

function chart(label, config, height) {
  const canvas = element("canvas", { role: "img", "aria-label": label });
  pendingCharts.push([canvas, config]);
  return element("div", { class: "chart", style: height && `height: ${height}px` }, canvas);
}

/** Call this after the view is in the page, since a canvas has no size before. */
function drawCharts() {
  for (const each of Object.values(Chart.instances)) each.destroy();
  for (const [canvas, config] of pendingCharts.splice(0)) new Chart(canvas, config);
}

/** From one power of ten to another, with a tick at each. */
function logAxis(values, title, format) {
  const low = Math.floor(Math.log10(Math.min(...values)));
  const high = Math.max(Math.ceil(Math.log10(Math.max(...values))), low + 1);
  const ticks = Array.from({ length: high - low + 1 }, (_, i) => ({ value: 10 ** (low + i) }));
  return {
    type: "logarithmic",
    min: 10 ** low,
    max: 10 ** high,
    title: { display: true, text: title },
    afterBuildTicks: (axis) => (axis.ticks = ticks),
    ticks: { callback: format, maxRotation: 0 },
  };
}

/** A dot for each workload, in a line for each group. */
function speedupChart(groups) {
  const labels = [...groups.keys()];
  const dots = [...groups.values()].flatMap((rows, line) =>
    rows.map((row, i) => ({ x: row.speedup, y: line + (rows.length > 1 ? ((i * 0.618) % 1) - 0.5 : 0) * 0.5, row })),
  );
  const x = logAxis([0.5, 2, ...dots.map((dot) => dot.x)], "speed-up over the best rival", (v) => `${digits(v)}x`);
  x.grid = { color: ({ tick }) => (tick?.value === 1 ? "#1b1f24" : "#e6e9ed") };
  const y = {
    reverse: true,
    min: -0.5,
    max: labels.length - 0.5,
    grid: { display: false },
    afterBuildTicks: (axis) => (axis.ticks = labels.map((_, value) => ({ value }))),
    ticks: { autoSkip: false, callback: (value) => labels[value] },
  };
  const backgroundColor = dots.map(({ row }) => `${COLOURS[TONES.get(row.standing) ?? "level"]}b0`);
  const tooltip = { callbacks: { label: ({ raw }) => `${raw.row.key}: ${times(raw.x)}` } };
  const options = {
    scales: { x, y },
    plugins: { legend: { display: false }, tooltip },
    onClick: (_, [hit]) => hit && (location.hash = dots[hit.index].row.link),
  };
  const data = { datasets: [{ data: dots, backgroundColor, borderWidth: 0, pointRadius: 4.5, pointHitRadius: 4 }] };
  const height = Math.max(70 + 36 * labels.length, 150);
  return chart("The speed-up of each workload", { type: "scatter", data, options }, height);
}

/** A line whose noisy points are hollow. */
const line = (label, data, colour, areNoisy = []) => ({
  label,
  data,
  areNoisy,
  borderColor: colour,
  backgroundColor: colour,
  pointBackgroundColor: data.map((_, i) => (areNoisy[i] ? "white" : colour)),
  pointBorderWidth: 1.5,
  clip: false,
  pointRadius: 4,
});

const noiseMark = ({ dataset, dataIndex }) => (dataset.areNoisy[dataIndex] ? " (noisy)" : "");

/** A size at which tkernels is broken is a gap in its line, with a cross on the axis. */
function curveChart({ key, sizeLabel, sizes, areBroken, series, ceiling: [ceilingName, ceiling] }) {
  const points = (rates) => sizes.map((x, i) => ({ x, y: rates[i] && rates[i] / 1e9 }));
  const datasets = series.map(({ name, rates, colour, areNoisy }) => ({
    ...line(name, points(rates), colour, areNoisy),
    borderWidth: name === "tkernels" ? 3 : 1.5,
  }));
  const dotted = { borderDash: [3, 4], borderWidth: 1, pointRadius: 0 };
  if (ceiling) datasets.push({ ...line(`${ceilingName} rate`, points(sizes.map(() => ceiling)), "#1b1f24"), ...dotted });
  const y = logAxis(datasets.flatMap(({ data }) => data.map((point) => point.y)).filter(Boolean), "GB/s", digits);
  if (areBroken.includes(true)) datasets.push({ ...CROSSES, data: sizes.map((x, i) => ({ x, y: areBroken[i] ? y.min : null })) });
  const compact = (value) => value.toLocaleString("en", { notation: "compact" });
  const callbacks = {
    title: ([item]) => item && `${sizeLabel}: ${item.raw.x.toLocaleString("en")}`,
    label: (item) => item.dataset.label + (item.dataset.areNoisy ? `: ${digits(item.raw.y)} GB/s${noiseMark(item)}` : ""),
  };
  const options = {
    scales: { x: logAxis(sizes, sizeLabel, compact), y },
    interaction: { mode: "index", intersect: false },
    plugins: {
      legend: { labels: { boxWidth: 14, boxHeight: 2, filter: ({ text }) => text !== CROSSES.label } },
      tooltip: { filter: ({ raw }) => raw.y !== null, callbacks },
    },
  };
  return chart(`The throughput of ${key}`, { type: "line", data: { datasets }, options });
}

/** A broken run is a gap in the line, with a cross above it. */
function historyChart(points) {
  const top = 1.1 * Math.max(1e-9, ...points.map((point) => point.seconds ?? 0));
  const datasets = [
    line("tkernels", points.map((x) => x.seconds), COLOURS.ours, points.map((x) => x.isNoisy)),
    { ...CROSSES, data: points.map((x) => (x.isBroken ? top : null)) },
  ];
  const tooltip = {
    filter: ({ raw }) => raw !== null,
    callbacks: { label: (item) => (item.datasetIndex ? CROSSES.label : seconds(item.raw) + noiseMark(item)) },
  };
  const options = {
    scales: { x: { offset: true }, y: { beginAtZero: true, ticks: { callback: (value) => value && seconds(value) } } },
    interaction: { mode: "index", intersect: false },
    plugins: { legend: { display: false }, tooltip },
  };
  const data = { labels: points.map((point) => point.commit.slice(0, 12)), datasets };
  return chart("The time of tkernels in each run", { type: "line", data, options }, 220);
}
