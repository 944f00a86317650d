"use strict";

const runs = JSON.parse(document.getElementById("runs").textContent);
const PALETTE = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf", "#bcbd22", "#555555"];
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
const main = document.querySelector("main");
const view = { logarithmic: false };
const charts = new Map(); // from an element to the function that draws in it
const onScreen = new Set();

runs.forEach((run, number) => Object.assign(run, { colour: PALETTE[number % PALETTE.length], shown: true }));

// Children that are strings become text, never markup.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Plotly reads a few tags in its labels.
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const keysOf = (part) => [...new Set(runs.flatMap((run) => Object.keys(run[part])))];
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);
const shownRuns = () => runs.filter((run) => run.shown);

function named(run) {
  const swatch = make("span", { className: "swatch" });
  swatch.style.background = run.colour;
  return make("span", {}, swatch, run.name);
}

function table(header, rows) {
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  return make("div", { className: "scrolls" }, make("table", {}, row("th", header), ...rows.map((cells) => row("td", cells))));
}

const byRun = (part, keys) => table(["Run", ...keys], runs.map((run) => [named(run), ...keys.map((key) => own(run[part], key) ?? "")]));
const folded = (title, ...children) => make("details", {}, make("summary", {}, title), ...children);

function section(id, title, ...children) {
  main.append(make("section", { id }, make("h2", {}, title), ...children));
}

function checkbox(checked, change, ...label) {
  const onchange = (event) => {
    change(event.target.checked);
    onScreen.forEach((element) => charts.get(element)(element));
  };
  return make("label", {}, make("input", { type: "checkbox", checked, onchange }), " ", ...label);
}

// A chart is drawn only when it comes into sight, so that hundreds of them cost nothing.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    isIntersecting ? onScreen.add(target) && charts.get(target)(target) : onScreen.delete(target);
  }
}, { rootMargin: "600px" });

function chart(draw) {
  const element = make("div", { className: "chart" });
  charts.set(element, draw);
  watcher.observe(element);
  return element;
}

function traces(run, { x, y, low, high }) {
  const line = { x, y, name: literal(run.name), mode: x.length < 25 ? "lines+markers" : "lines", line: { color: run.colour, width: 1.5 } };
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return low ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${run.colour}26` }, line] : [line];
}

function marks(run) {
  const mark = (step, top, dash) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: top, line: { color: run.colour, width: 1, dash } });
  const skips = Object.values(run.skipped).flatMap(({ steps }) => steps);
  return [...run.restarts.slice(-50).map((step) => mark(step, 1, "dot")), ...skips.map((step) => mark(step, 0.05, "solid"))];
}

function curve(key) {
  const draw = (element) => {
    const having = shownRuns().filter((run) => own(run.curves, key));
    Plotly.react(element, having.flatMap((run) => traces(run, run.curves[key])), {
      margin: { l: 52, r: 8, t: 8, b: 36 },
      showlegend: false,
      hoverlabel: { namelength: -1 },
      xaxis: { title: { text: "step", standoff: 2 }, zeroline: false },
      yaxis: { type: view.logarithmic ? "log" : "linear", zeroline: false, exponentformat: "e" },
      shapes: having.flatMap(marks),
    }, CONFIG);
  };
  return make("div", {}, make("h3", {}, key), chart(draw));
}

function showRuns() {
  const count = (run) => Object.values(run.skipped).reduce((sum, skips) => sum + skips.count, 0);
  section("overview", "Runs", table(
    ["Run", "State", "Step", "Best", "Time", "Restarts", "Skipped updates"],
    runs.map((run) => [
      checkbox(true, (checked) => (run.shown = checked), named(run)),
      run.remark ? `${run.state} (${run.remark})` : run.state,
      run.progress, run.best, run.took, `${run.restarts.length}`, `${count(run)}`,
    ]),
  ));
}

function showSettings() {
  const keys = keysOf("settings");
  const differs = (key) => runs.some((run) => own(run.settings, key) !== own(runs[0].settings, key));
  const [differing, same] = [keys.filter(differs), keys.filter((key) => !differs(key))];
  const holders = (key) => runs.filter((run) => own(run.settings, key) !== undefined).length;
  differing.sort((a, b) => holders(b) - holders(a));
  section("settings", runs.length > 1 ? "Settings that differ" : "Settings",
    differing.length ? byRun("settings", differing) : runs.length > 1 ? make("p", {}, "None do.") : "",
    folded(`${same.length} ${runs.length > 1 ? "that they share" : "settings"}`,
      table(["Setting", "Value"], same.map((key) => [key, runs[0].settings[key]]))));
}

// Such as the score of each class, the rate of each group, and the machine's figures.
const isDetail = (key) => key.split("/").length > 2 || /(^|\/)(lr\/\d+|loss_scale|memory_gb)$/.test(key);

function showScores() {
  const keys = keysOf("scores");
  const details = keys.filter(isDetail);
  if (!keys.length) return;
  section("scores", "Last scores", byRun("scores", keys.filter((key) => !isDetail(key))),
    details.length ? folded(`${details.length} more`, byRun("scores", details)) : "");
}

function showCurves() {
  const scores = new Set(keysOf("scores"));
  const rank = (key) => (scores.has(key) ? 0 : /^time\/|(^|\/)(lr|grad_norm)$/.test(key) ? 2 : 1);
  const keys = keysOf("curves").sort((a, b) => rank(a) - rank(b));
  const grid = (some) => make("div", { className: "charts" }, ...some.map(curve));
  const details = keys.filter((key) => isDetail(key) && !/^[^/]+\/[^/]+\/loss$/.test(key));
  section("curves", "Curves",
    make("p", {}, checkbox(false, (checked) => (view.logarithmic = checked), "Logarithmic"),
      "Drag to zoom. A band is the range that a point stands for, a dotted line a restart, and a tick skipped updates."),
    grid(keys.filter((key) => !details.includes(key))),
    details.length ? folded(`${details.length} more`, grid(details)) : "");
}

function film(run, frames) {
  const [image, caption] = [make("img", { alt: run.name }), make("span")];
  const show = (index) => ([caption.textContent, image.src] = [`, step ${frames[index][0].toLocaleString("en")}`, frames[index][1]]);
  const last = frames.length - 1;
  const slider = make("input", { type: "range", max: last, value: last, hidden: !last, ariaLabel: "step", oninput: () => show(slider.value) });
  show(last);
  return make("figure", {}, make("figcaption", {}, named(run), caption), image, slider);
}

function showPictures() {
  const films = (key) => runs.filter((run) => own(run.pictures, key)).map((run) => film(run, run.pictures[key]));
  const parts = keysOf("pictures").flatMap((key) => [make("h3", {}, key), make("div", { className: "pictures" }, ...films(key))]);
  if (parts.length) section("pictures", "Pictures", ...parts);
}

function showTime() {
  const colours = ["#44566c", "#e0a030", "#8e6bbf", "#cc5555", "#55a58a"];
  const element = chart(() => {
    const timed = shownRuns().reverse();
    const bars = keysOf("time").map((kind, number) => ({
      type: "bar", orientation: "h", name: kind, marker: { color: colours[number] },
      y: timed.map((run) => literal(run.name)), x: timed.map((run) => run.time[kind]),
    }));
    Plotly.react(element, bars, {
      barmode: "stack", margin: { r: 8, t: 30, b: 40 }, legend: { orientation: "h", traceorder: "normal", y: 1, yanchor: "bottom" },
      xaxis: { title: { text: "seconds" } }, yaxis: { type: "category", automargin: true },
    }, CONFIG);
  });
  element.style.height = `${100 + 30 * runs.length}px`;
  if (keysOf("time").length) section("time", "Where the time went", element);
}

function showEvents() {
  const when = (time) => new Date(1000 * time).toLocaleString();
  const rows = runs.flatMap((run) => [
    ...run.events.map(({ time, event, step, cause }) => [named(run), when(time), event, step?.toLocaleString("en") ?? "", cause]),
    ...Object.entries(run.skipped).map(([key, { count, steps }]) => [
      named(run), "", `${key}: ${count}`, `up to ${steps.slice(0, 10).join(", ")}${steps.length > 10 ? ", …" : ""}`, "not finite; log.txt names the samples",
    ]),
  ]);
  if (rows.length) section("events", "Starts, stops and skipped updates", table(["Run", "When", "What", "Step", "Why"], rows));
}

[showRuns, showSettings, showScores, showCurves, showPictures, showTime, showEvents].forEach((show) => show());
