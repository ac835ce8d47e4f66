// Turns an embedded trace into rows that can be searched by bisection.

const DEVICE_WORK = new Set(["kernel", "gpu_memcpy", "gpu_memset"]);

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
  const { opening, columns, lanes, depths } = await gunzip(script).json();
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
    lanes: fillLanes(lanes, slices, depths),
    steps: slices.filter((slice) => slice.category === "step").sort((a, b) => a.startNs - b.startNs),
    endNs: slices.reduce((endNs, slice) => Math.max(endNs, slice.endNs), lastBlockNs),
    // Added to every time, to line up a step with the same step of the other trace.
    shiftNs: 0,
  };
}

// The slices come lane by lane. Device lanes go by name, and host lanes busiest first.
function fillLanes(lanes, slices, depths) {
  let next = 0;
  const filled = lanes.filter((lane) => lane.slices).map((lane) => {
    const rows = [];
    for (const last = next + lane.slices; next < last; next++) (rows[depths[next]] ??= []).push(slices[next]);
    const gaps = lane.gapsNs.map(([startNs, durNs]) => new Slice("idle", "idle", startNs, durNs));
    return {
      title: `${lane.process} · ${lane.name}`,
      onDevice: lane.onDevice,
      rank: lane.onDevice ? 0 : lane.slices,
      rows: rows.map((row) => new Row(row)),
      gaps: gaps.length ? new Row(gaps) : null,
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

// A launch's device work, or the launch of a piece of device work. A graph launch starts many.
function linkedSlices(slice) {
  const { correlation } = slice.args;
  if (!correlation) return [];
  const { slices, chrome } = slice.track.trace;
  const sharing = slices.filter(({ index }) => chrome.number(index, ".correlation") === correlation);
  const isLaunch = (other) => other.category === "cuda_runtime";
  if (!isLaunch(slice)) return sharing.filter(isLaunch);
  return sharing.filter((other) => DEVICE_WORK.has(other.category)).sort((a, b) => a.startNs - b.startNs);
}
