// Draws the scheduler's snapshots. Names are users' text, so they only ever become text nodes.
"use strict";

const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b5ea7", "#8c8c00"];
const SVG_TAGS = new Set(["svg", "rect", "line", "text", "title", "polyline"]);
const POLL_MS = 500;
const HISTORY = 60;
const colours = new Map([["default", "#9aa0a6"]]);
const rates = new Map();
const byId = (id) => document.getElementById(id);

function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function colour(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[(colours.size - 1) % PALETTE.length]);
  return colours.get(name);
}

function label(name, depth = 0) {
  const swatch = make("span", { class: "swatch", style: `background:${colour(name)};margin-left:${16 * depth}px` });
  return make("span", {}, swatch, name);
}

function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(0)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

function flops(rate) {
  if (rate < 1) return "–";
  const power = Math.min(Math.floor(Math.log10(rate) / 3), 6);
  return `${+(rate / 1000 ** power).toPrecision(3)} ${["", "k", "M", "G", "T", "P", "E"][power]}Flop/s`;
}

function limits(context) {
  if (context.addresses) return "named";
  const text = ({ min, max }) => (max === null ? `${min}+` : min === max ? `${min}` : `${min}–${max}`);
  const given = [[context.workers, ""], [context.gpus, " GPU"]].filter(([{ min, max }]) => min || max !== null);
  return given.map(([range, unit]) => text(range) + unit).join(", ") || "any";
}

function sparkline(context) {
  const history = [...(rates.get(context.id) ?? []), context.counters.flop_rate].slice(-HISTORY);
  rates.set(context.id, history);
  const top = Math.max(...history);
  if (!top) return "";
  const points = history.map((rate, k) => `${(k + HISTORY - history.length) * 1.5},${17 - (16 * rate) / top}`);
  const line = { points: points.join(" "), fill: "none", stroke: colour(context.name), "stroke-width": 1.5 };
  return make("svg", { width: 90, height: 18, style: "display:block" }, make("polyline", line));
}

function fill(table, rows) {
  const headings = [...table.tHead.rows[0].cells];
  const cell = (content, k) => make("td", { class: headings[k].className }, content);
  table.tBodies[0].replaceChildren(...rows.map((row) => make("tr", {}, ...row.map(cell))));
}

function drawContexts(contexts) {
  const depths = new Map([["default", -1]]);
  const count = (number) => number.toLocaleString("en");
  fill(byId("contexts"), contexts.map((context) => {
    const { name, counters: c } = context;
    if (name !== "default") depths.set(name, depths.get(context.parent ?? "default") + 1);
    return [
      label(name, Math.max(depths.get(name), 0)), make("span", { class: context.state }, context.state),
      context.priority, context.weight, context.holds.length, limits(context), context.policy,
      ...[c.pending_tasks - c.ready_tasks - c.running_tasks, c.ready_tasks, c.running_tasks].map(count),
      count(c.finished_tasks), count(c.failed_tasks), flops(c.flop_rate), sparkline(context),
      duration(c.idle_seconds), c.iteration.some(Boolean) ? c.iteration.join(" / ") : "–",
    ];
  }));
}

function drawTimeline({ workers, worker_count, resizes }, span) {
  const svg = byId("timeline");
  const [left, right] = [210, svg.clientWidth - 16];
  const row = Math.max(4, Math.min(30, 480 / workers.length));
  const bottom = 10 + row * workers.length;
  const x = (ago) => right - ((right - left) * Math.min(ago, span)) / span;
  const shapes = [];
  const seen = new Set();
  workers.forEach((worker, k) => {
    const band = { y: 10 + k * row, height: row * 0.85 };
    const name = `${worker.address.split("//").pop()} ${worker.device.toUpperCase()}`;
    const note = worker.status === "running" ? "" : `, ${worker.status}`;
    shapes.push(make("rect", { ...band, x: left, width: right - left, fill: "#f3f3f3" }));
    if (row >= 12) shapes.push(make("text", { x: left - 8, y: band.y + row * 0.58, "text-anchor": "end" }, name + note));
    for (const [context, start, stop] of worker.served) {
      const bar = { ...band, class: "served", x: x(start), width: Math.max(x(stop) - x(start), 1), fill: colour(context) };
      shapes.push(make("rect", bar, make("title", {}, `${context} on ${name}`)));
      seen.add(context);
    }
  });
  for (const resize of resizes.filter(({ time }) => time < span)) {
    const mark = { x1: x(resize.time), x2: x(resize.time), y1: 0, y2: 8, stroke: colour(resize.context), "stroke-width": 3 };
    shapes.push(make("line", mark, make("title", {}, `${resize.context}: ${resize.reason}`)));
  }
  for (let tick = 0; tick <= 5; tick++) {
    const ago = (span * tick) / 5;
    shapes.push(make("text", { x: x(ago), y: bottom + 14, "text-anchor": "middle" }, tick ? `−${duration(ago)}` : "now"));
  }
  svg.setAttribute("height", bottom + 20);
  svg.replaceChildren(...shapes);
  byId("legend").replaceChildren(...[...seen].sort().map((name) => make("li", {}, label(name))));
  byId("more-workers").textContent = worker_count > workers.length ? `The first ${workers.length} of ${worker_count}.` : "";
}

function drawResizes(resizes) {
  const row = ({ time, context, before, after, reason }) => [
    `${duration(time)} ago`, label(context), `${before} → ${after}`, reason,
  ];
  fill(byId("resizes"), resizes.map(row).reverse());
}

async function refresh() {
  const span = Number(byId("span").value);
  const answer = await fetch(`contexts.json?seconds=${span}`).catch(() => null);
  byId("offline").hidden = Boolean(answer?.ok);
  if (!answer?.ok) return;
  const snapshot = await answer.json();
  drawContexts(snapshot.contexts);
  drawTimeline(snapshot, span);
  drawResizes(snapshot.resizes);
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

document.title = "Dask: Contexts";
document.querySelector(".navbar a[href='contexts']").closest("li").classList.add("active");
byId("span").addEventListener("change", refresh);
poll();
