// Turns an embedded trace into rows that can be searched by bisection.

const DEVICE_TASKS = new Set(["kernel", "gpu_memcpy", "gpu_memset", "collective"]);

// The first index from `low` whose value is at least `wanted`.
function bisect(sorted, wanted, low = 0) {
  let high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A Chrome row as it is drawn, or an idle gap, which has none.
class Slice {
  constructor(name, category, startNs, durNs, chrome = null, index = -1) {
    this.name = name;
    this.category = category;
    this.startNs = startNs;
    this.endNs = startNs + durNs;
    this.chrome = chrome;
    this.index = index;
    this.track = null;
  }

  get durNs() {
    return this.endNs - this.startNs;
  }

  // Its row without the numbers, which equal slices share.
  get form() {
    return this.chrome.fixed(this.index);
  }

  get correlation() {
    return this.chrome?.number(this.index, ".correlation");
  }

  get args() {
    return this.chrome?.row(this.index).args ?? {};
  }
}

// Slices that do not overlap, in order of time, so that their ends are sorted too.
class Row {
  constructor(slices) {
    this.slices = slices;
    this.startsNs = new Float64Array(slices.length);
    this.endsNs = new Float64Array(slices.length);
    slices.forEach((slice, index) => {
      this.startsNs[index] = slice.startNs;
      this.endsNs[index] = slice.endNs;
    });
  }

  nearest(atNs) {
    const index = bisect(this.endsNs, atNs);
    const [before, after] = [this.slices[index - 1], this.slices[index]];
    if (!before || !after) return before ?? after;
    return distanceNs(before, atNs) < distanceNs(after, atNs) ? before : after;
  }
}

const distanceNs = (slice, atNs) => Math.max(slice.startNs - atNs, atNs - slice.endNs, 0);

function gunzip(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function unpackTrace(script) {
  const { opening, columns, lanes, devices, depths, clock, offsetNs, explained } = await gunzip(script).json();
  const chrome = new ChromeRows(opening, columns);
  const slices = [];
  const curves = new Map();
  for (let index = 0; index < columns.formOf.length; index++) {
    const { ph, name, cat } = chrome.fixed(index);
    const atNs = chrome.number(index, "ts");
    if (ph === "X") {
      const category = cat === "user_annotation" && name.startsWith("ProfilerStep#") ? "step" : cat;
      slices.push(new Slice(name, category, atNs, chrome.number(index, "dur"), chrome, index));
    } else if (name === "[memory]") {
      const title = chrome.number(index, ".Device Type") ? "device memory" : "host memory";
      if (!curves.has(title)) curves.set(title, new MemoryCurve(title));
      curves.get(title).add(atNs, chrome.number(index, ".Total Allocated"));
    }
  }
  const memory = [...curves.values()].sort((a, b) => a.name.localeCompare(b.name));
  const lastBlockNs = Math.max(0, ...memory.map((curve) => curve.timesNs.at(-1)));
  return {
    label: script.dataset.label,
    chrome,
    slices,
    memory,
    explained,
    lanes: [...devices.map(deviceLane), ...fillLanes(lanes, slices, depths)],
    steps: slices.filter((slice) => slice.category === "step").sort((a, b) => a.startNs - b.startNs),
    endNs: slices.reduce((endNs, slice) => Math.max(endNs, slice.endNs), lastBlockNs),
    // The ranks of a job name one clock, and each starts that long after the first.
    clock,
    offsetNs,
    // Added to every time, to line up a step with the same step of the other trace.
    shiftNs: 0,
  };
}

function gapRow(gapsNs) {
  const gaps = gapsNs.map(([startNs, ...causesNs]) =>
    Object.assign(new Slice("idle", "idle", startNs, causesNs.reduce((sum, ns) => sum + ns)), { causesNs }),
  );
  return gaps.length ? new Row(gaps) : null;
}

// The times at which none of a device's streams works.
function deviceLane({ process, gapsNs }) {
  return { title: `${process} · all lanes idle`, onDevice: true, isDevice: true, rows: [], gaps: gapRow(gapsNs) };
}

// The slices come lane by lane. Device lanes go by name, and host lanes busiest first.
function fillLanes(lanes, slices, depths) {
  let next = 0;
  const filled = lanes.filter((lane) => lane.slices).map((lane) => {
    const rows = [];
    for (const last = next + lane.slices; next < last; next++) (rows[depths[next]] ??= []).push(slices[next]);
    return {
      title: `${lane.process} · ${lane.name}`,
      onDevice: lane.onDevice,
      rank: lane.onDevice ? 0 : lane.slices,
      rows: rows.map((row) => new Row(row)),
      gaps: gapRow(lane.gapsNs),
    };
  });
  const inOrder = new Intl.Collator("en", { numeric: true }).compare;
  return filled.sort((a, b) => b.rank - a.rank || inOrder(a.title, b.title));
}

// The running sum of a trace's allocations.
class MemoryCurve {
  timesNs = [];
  bytes = [];
  lowBytes = 0;
  peakBytes = 0;

  constructor(name) {
    this.name = name;
  }

  add(atNs, heldBytes) {
    this.timesNs.push(atNs);
    this.bytes.push(heldBytes);
    this.lowBytes = Math.min(this.lowBytes, heldBytes);
    this.peakBytes = Math.max(this.peakBytes, heldBytes);
  }

  heldAt(atNs) {
    return this.bytes[bisect(this.timesNs, atNs) - 1] ?? 0;
  }
}

const isLaunch = (slice) => slice.category === "cuda_runtime";

function launchOf(task) {
  const { trace } = task.track;
  // Backwards, so that a runtime call wins over the driver call inside it.
  trace.launches ??= new Map(trace.slices.filter(isLaunch).reverse().map((one) => [one.correlation, one]));
  return task.correlation && trace.launches.get(task.correlation);
}

// A launch's device work, or the launch of a piece of device work. A graph launch starts many.
function linkedSlices(slice) {
  const { correlation } = slice;
  if (!correlation) return [];
  if (!isLaunch(slice)) return [launchOf(slice)].filter(Boolean);
  const tasks = slice.track.trace.slices.filter(({ category }) => DEVICE_TASKS.has(category));
  return tasks.filter((task) => task.correlation === correlation).sort((a, b) => a.startNs - b.startNs);
}
