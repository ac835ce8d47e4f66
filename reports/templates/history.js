// Draws a test's charts when it comes into view. A point is [stop, value, low, high].
// A shift is [stop, worse, figures], and then the stop at which it began if it was gradual.

const { stored, stops, charts, shiftsOf } = JSON.parse(document.getElementById("data").textContent);
const sections = [...document.querySelectorAll(".history")];
const machines = [...document.querySelectorAll(".machine")];
const pointer = document.querySelector(".pointer");
const filter = document.getElementById("filter");
const onlyShifted = document.getElementById("only-shifted");

const FORMATS = {
  time_us: (us) => formatNs(us * 1000),
  flops: (flops) => scaled(flops, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"], 3),
  peak_bytes: formatBytes,
};
const [LEFT, TOP, BOTTOM] = [72, 12, 110];
const LEAST_RANGE = 0.1; // of the highest value, so that a wobble of 1% does not fill the chart
const isOn = (button) => button.getAttribute("aria-pressed") === "true";

function shape(parent, tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function valueRange(lines) {
  let [low, high] = [Infinity, -Infinity];
  for (const [, value] of lines.flatMap((line) => line.points)) {
    if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  const margin = Math.max((high - low) * 0.1, (LEAST_RANGE * high - (high - low)) / 2) || 1;
  return [Math.max(0, low - margin), high + margin];
}

// A baseline holds until the next one, so it is drawn in steps.
function stepPath(points, x, y) {
  return points.map(([stop, value], index) => {
    const joined = index && points[index - 1][1] !== null;
    const end = x(points[index + 1]?.[0] ?? stops.length - 1);
    return value === null ? "" : `${joined ? "L" : "M"}${x(stop)} ${y(value)}H${end}`;
  }).join("");
}

// One outline for each stretch of runs that have an interval.
function bandPath(points, x, y) {
  const stretches = [[]];
  for (const point of points) point.length > 2 ? stretches.at(-1).push(point) : stretches.push([]);
  return stretches.filter((stretch) => stretch.length).map((stretch) => {
    const edge = (column) => stretch.map((point) => `${x(point[0])} ${y(point[column])}`);
    return `M${[...edge(2), ...edge(3).reverse()].join("L")}Z`;
  }).join("");
}

function draw(figure, allLines) {
  figure.querySelector("svg")?.remove();
  const svg = shape(figure, "svg", { role: "img", "aria-label": figure.textContent });
  const lines = allLines.filter((line) => isOn(machines[line.machine]));
  if (!lines.length) return shape(svg, "text", { x: LEFT, y: 60 }, "not measured");
  const format = FORMATS[figure.dataset.metric];
  const right = figure.clientWidth - 6;
  const stepPx = (right - LEFT) / Math.max(1, stops.length - 1);
  const [low, high] = valueRange(lines);
  const x = (stop) => +(LEFT + stop * stepPx).toFixed(1);
  const y = (value) => +(BOTTOM - clamp((value - low) / (high - low), 0, 1) * (BOTTOM - TOP)).toFixed(1);

  for (const value of [low, (low + high) / 2, high]) {
    shape(svg, "path", { class: "grid", d: `M${LEFT} ${y(value)}H${right}` });
    shape(svg, "text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value));
  }
  shape(svg, "text", { x: LEFT, y: BOTTOM + 16 }, stops[0][1]);
  shape(svg, "text", { x: right, y: BOTTOM + 16, "text-anchor": "end" }, stops.at(-1)[1]);
  for (const { machine, points, shifts } of lines) {
    const group = shape(svg, "g", { class: `colour-${machine % 6}` });
    const places = points.filter((point) => point[1] !== null).map(([stop, value]) => `${x(stop)} ${y(value)}`);
    shape(group, "path", { class: "band", d: bandPath(points, x, y) });
    shape(group, "path", { class: "line", d: stored ? stepPath(points, x, y) : `M${places.join("L")}` });
    shape(group, "path", { class: "dots", d: places.map((place) => `M${place}h0`).join("") });
    for (const [stop, worse, , since = stop] of shifts) {
      const tone = worse ? "worse" : "better";
      const d = `M${x(stop)} ${TOP}V${BOTTOM}`;
      shape(svg, "path", since < stop ? { class: `stretch ${tone}`, d: `${d}H${x(since)}V${TOP}Z` } : { class: `mark ${tone}`, d });
      shape(svg, "text", { class: tone, x: x((since + stop) / 2), y: TOP - 2, "text-anchor": "middle" }, worse ? "▲" : "▼");
    }
  }

  const cursor = shape(svg, "path", { class: "cursor" });
  // A finger leaves as soon as it lifts, so its figures stay until the next touch or scroll.
  svg.onpointerleave = ({ pointerType }) => { if (pointerType !== "touch") hidePointer(); };
  svg.onpointermove = svg.onpointerdown = (event) => {
    const near = (event.clientX - svg.getBoundingClientRect().left - LEFT) / stepPx;
    const stop = nearestStop(lines, near, stepPx);
    cursor.setAttribute("d", `M${x(stop)} ${TOP}V${BOTTOM}`);
    pointer.textContent = describe(lines, stop, format);
    pointer.hidden = false;
    pointer.style.left = `${clamp(event.clientX + 12, 0, innerWidth - pointer.offsetWidth - 20)}px`;
    pointer.style.top = `${Math.min(svg.getBoundingClientRect().bottom, innerHeight - pointer.offsetHeight)}px`;
  };
}

function hidePointer() {
  if (pointer.hidden) return;
  pointer.hidden = true;
  for (const cursor of document.querySelectorAll(".cursor[d]")) cursor.removeAttribute("d");
}

// A shift within a few pixels wins, since a long history has several stops to a pixel.
function nearestStop(lines, near, stepPx) {
  const nearest = (rows) => rows.reduce((best, [stop]) => (Math.abs(stop - near) < Math.abs(best - near) ? stop : best), Infinity);
  const shift = nearest(lines.flatMap((line) => line.shifts));
  return Math.abs(shift - near) * stepPx < 4 ? shift : nearest(lines.flatMap((line) => line.points));
}

function describe(lines, stop, format) {
  const rows = [stops[stop].filter(Boolean).join("  ")];
  for (const { machine, points, shifts } of lines) {
    const point = points.findLast(([at]) => (stored ? at <= stop : at === stop));
    if (!point) continue;
    const [, value, low, high] = point;
    const interval = low === undefined ? "" : ` (${format(low)} to ${format(high)})`;
    rows.push(`${value === null ? "no baseline" : format(value)}${interval} on ${machines[machine].textContent}`);
    rows.push(...shifts.filter(([at, , , since = at]) => since <= stop && stop <= at).map(([, , figures]) => `shift: ${figures}`));
  }
  return rows.join("\n");
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    const drawn = charts[sections.indexOf(target)];
    for (const figure of target.querySelectorAll("figure")) draw(figure, drawn[figure.dataset.metric]);
  }
}, { rootMargin: "600px" });

function refresh() {
  const wanted = filter.value.trim().toLowerCase();
  for (const section of sections) {
    const named = section.firstElementChild.textContent.toLowerCase().includes(wanted);
    section.hidden = !named || (isOn(onlyShifted) && !("shifted" in section.dataset));
    watcher.observe(section);
  }
  const isShown = ([test, machine]) => !sections[test].hidden && isOn(machines[machine]);
  for (const row of document.querySelectorAll(".shifts tbody tr")) {
    row.hidden = !isShown([row.dataset.test, row.dataset.machine]);
  }
  const table = document.querySelector(".shifts");
  if (table) table.hidden = !table.querySelector("tbody tr:not([hidden])");
  const count = shiftsOf.filter(isShown).length;
  document.querySelector("#shift-count span").textContent = count < shiftsOf.length ? `${count} of ` : "";
  document.getElementById("no-match").hidden = sections.some((section) => !section.hidden);
}

for (const button of [...machines, onlyShifted]) {
  button.onclick = () => { button.setAttribute("aria-pressed", !isOn(button)); refresh(); };
}
addEventListener("pointerdown", hidePointer, { capture: true });
addEventListener("scroll", hidePointer);
filter.oninput = window.onresize = refresh;
refresh();
