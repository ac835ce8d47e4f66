// Turns an embedded Chrome trace and its layout into rows that can be searched by bisection.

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
  const [chrome, layout] = await Promise.all(
    [script, script.nextElementSibling].map((part) => gunzip(part).json()),
  );
  const trace = {
    label: script.dataset.label,
    script,
    lanes: [],
    steps: [],
    byCorrelation: new Map(),
    memory: layout.memory.map(memoryCurve),
    endNs: 0,
    // Added to every time, to line up a step with the same step of the other trace.
    shiftNs: 0,
  };
  const events = chrome.traceEvents.filter((event) => event.ph === "X");
  let next = 0;
  for (const lane of layout.lanes) {
    const depths = [];
    for (const last = next + lane.slices; next < last; next++) {
      (depths[layout.depths[next]] ??= []).push(addSlice(trace, events[next]));
    }
    if (!depths.length) continue;
    const gaps = lane.gapsNs.map(([startNs, durNs]) => (
      { name: "idle", category: "idle", startNs, endNs: startNs + durNs, args: {}, track: null }
    ));
    trace.lanes.push({
      title: `${lane.process} · ${lane.name}`,
      onDevice: lane.onDevice,
      rows: depths.map((slices) => new Row(slices)),
      gaps: gaps.length ? new Row(gaps) : null,
    });
  }
  const inOrder = new Intl.Collator("en", { numeric: true }).compare;
  trace.lanes.sort((a, b) => a.onDevice - b.onDevice || inOrder(a.title, b.title));
  trace.steps.sort((a, b) => a.startNs - b.startNs);
  for (const curve of trace.memory) trace.endNs = Math.max(trace.endNs, curve.timesNs.at(-1));
  return trace;
}

function addSlice(trace, { name, cat: category, ts, dur, args }) {
  const startNs = Math.round(ts * 1000);
  const endNs = startNs + Math.round(dur * 1000);
  const isStep = category === "user_annotation" && name.startsWith("ProfilerStep#");
  const slice = { name, category: isStep ? "step" : category, startNs, endNs, args, track: null };
  if (isStep) trace.steps.push(slice);
  if (args.correlation) {
    const sharing = trace.byCorrelation.get(args.correlation);
    if (sharing) sharing.push(slice);
    else trace.byCorrelation.set(args.correlation, [slice]);
  }
  trace.endNs = Math.max(trace.endNs, endNs);
  return slice;
}

function memoryCurve({ name, points }) {
  const bytes = points.map((point) => point[1]);
  return {
    name,
    bytes,
    timesNs: points.map((point) => point[0]),
    lowBytes: Math.min(0, ...bytes),
    peakBytes: Math.max(0, ...bytes),
    heldAt(atNs) {
      return bytes[bisect(this.timesNs, atNs) - 1] ?? 0;
    },
  };
}

// A launch's device work, or the launch of a piece of device work. A graph launch starts many.
function linkedSlices(slice) {
  const sharing = slice.track.trace.byCorrelation.get(slice.args.correlation) ?? [];
  const isLaunch = (other) => other.category === "cuda_runtime";
  if (!isLaunch(slice)) return sharing.filter(isLaunch);
  return sharing.filter((other) => DEVICE_WORK.has(other.category)).sort((a, b) => a.startNs - b.startNs);
}
