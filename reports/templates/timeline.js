// The viewer's state: the tracks, the stretch of time on screen, the selection and the search.

const MIN_SPAN_NS = 20;
const HIT_SLACK_PX = 3;

// The traces' headings, rows and memory curves, from top to bottom.
function stackTracks(traces) {
  const tracks = [];
  let top = RULER_PX;
  const add = (height, track) => {
    tracks.push(Object.assign(track, { top, height }));
    for (const slice of track.row?.slices ?? []) slice.track = track;
    top += height;
  };
  // Every trace's device first: host stacks are deep, and would push it out of sight.
  const parts = [true, false].flatMap((onDevice) => traces.map((trace) => [trace, onDevice]));
  for (const [trace, onDevice] of parts) {
    const lanes = trace.lanes.filter((lane) => lane.onDevice === onDevice && (lane.rows.length || lane.gaps));
    if (!lanes.length && (onDevice || !trace.memory.length)) continue;
    if (traces.length > 1) add(22, { title: trace.label, isTrace: true });
    for (const lane of lanes) {
      add(22, { title: lane.title });
      for (const row of lane.rows) add(18, { trace, lane, row });
      if (lane.gaps) add(8, { trace, lane, row: lane.gaps, isIdle: true });
    }
    for (const curve of onDevice ? [] : trace.memory) {
      add(22, { title: `${curve.name} · peak ${formatBytes(curve.peakBytes)}` });
      add(56, { trace, curve });
    }
    top += 6;
  }
  return { tracks, extentPx: top };
}

class Timeline {
  constructor(root, traces) {
    this.root = root;
    this.traces = traces;
    this.scroller = root.querySelector(".lanes");
    const { tracks, extentPx } = stackTracks(traces);
    this.tracks = tracks;
    this.rowTracks = tracks.filter((track) => track.row);
    root.querySelector(".extent").style.height = `${extentPx}px`;
    this.stepCount = Math.max(...traces.map((trace) => trace.steps.length));
    this.painter = new Painter(root.querySelector("canvas"), this);
    this.selected = null;
    this.linked = [];
    this.linkTarget = null;
    this.query = "";
    this.matches = [];
    this.measure();
    this.showAll();
  }

  measure() {
    this.widthPx = this.scroller.clientWidth;
    this.heightPx = this.scroller.clientHeight;
    this.scrollPx = this.scroller.scrollTop;
  }

  draw() {
    this.measure();
    if (this.widthPx) this.painter.paint();
  }

  // Input can arrive faster than frames do.
  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  get pxPerNs() {
    return Math.max(this.widthPx - 2 * MARGIN_PX, 1) / this.spanNs;
  }

  xAt(ns) {
    return MARGIN_PX + (ns - this.startNs) * this.pxPerNs;
  }

  nsAt(x) {
    return this.startNs + (x - MARGIN_PX) / this.pxPerNs;
  }

  // Both traces of a pair share it.
  memoryScale(name) {
    const curves = this.traces.flatMap((trace) => trace.memory).filter((curve) => curve.name === name);
    return {
      lowBytes: Math.min(...curves.map((curve) => curve.lowBytes)),
      highBytes: Math.max(...curves.map((curve) => curve.peakBytes)),
    };
  }

  show(startNs, spanNs) {
    const firstNs = Math.min(...this.traces.map((trace) => trace.shiftNs));
    const lastNs = Math.max(...this.traces.map((trace) => trace.shiftNs + trace.endNs));
    this.spanNs = clamp(spanNs, MIN_SPAN_NS, lastNs - firstNs);
    this.startNs = clamp(startNs, firstNs, lastNs - this.spanNs);
    this.root.querySelector(".range").value = `${formatNs(this.spanNs)} shown`;
    this.redraw();
  }

  showAll() {
    this.showStep(-1);
  }

  // Time then counts from that step's start, in both traces of a pair. -1 is every step.
  showStep(number) {
    this.step = clamp(number, -1, this.stepCount - 1);
    this.root.querySelector("select").value = this.step;
    let spanNs = 0;
    for (const trace of this.traces) {
      // A job's ranks move together, or the one that starts late would seem to be on time.
      const together = this.traces.filter((other) => other === trace || (trace.clock && other.clock === trace.clock));
      const startsNs = together.flatMap(({ steps, offsetNs }) => (steps[this.step] ? steps[this.step].startNs + offsetNs : []));
      trace.shiftNs = trace.offsetNs - (startsNs.length ? Math.min(...startsNs) : 0);
      const step = trace.steps[this.step];
      if (step) spanNs = Math.max(spanNs, step.endNs + trace.shiftNs);
    }
    this.stepSpanNs = spanNs;
    this.show(0, spanNs || Infinity);
    this.findMatches();
  }

  zoom(factor, aboutNs = this.zoomCentreNs()) {
    const spanNs = Math.max(this.spanNs * factor, MIN_SPAN_NS);
    this.show(aboutNs - ((aboutNs - this.startNs) * spanNs) / this.spanNs, spanNs);
  }

  zoomCentreNs() {
    const selectedNs = this.selected ? middleNs(this.selected) : NaN;
    const onScreen = selectedNs > this.startNs && selectedNs < this.startNs + this.spanNs;
    return onScreen ? selectedNs : this.startNs + this.spanNs / 2;
  }

  pan(px) {
    this.show(this.startNs + px / this.pxPerNs, this.spanNs);
  }

  focusSelection() {
    if (!this.selected) return;
    const spanNs = Math.max(1.2 * this.selected.durNs, MIN_SPAN_NS);
    this.show(middleNs(this.selected) - spanNs / 2, spanNs);
  }

  // What lies at a point of the canvas: a slice, the bytes held in memory, or nothing.
  hit(x, y) {
    const down = y + this.scrollPx;
    const track = this.tracks.find(({ top, height }) => top <= down && down < top + height);
    if (!track?.trace || y < RULER_PX) return {};
    const atNs = this.nsAt(x) - track.trace.shiftNs;
    if (track.curve) return { heldBytes: track.curve.heldAt(atNs) };
    const slice = track.row.nearest(atNs);
    return distanceNs(slice, atNs) * this.pxPerNs <= HIT_SLACK_PX ? { slice } : {};
  }

  select(slice) {
    const before = this.selected;
    this.selected = slice ?? null;
    this.linked = slice ? linkedSlices(slice) : [];
    // A graph's launch leads back to the kernel that led to it.
    this.linkTarget = this.linked.includes(before) ? before : this.linked[0];
    this.root.querySelector(".selection").replaceChildren(...(slice ? selectionPanel(slice, this) : []));
    this.redraw();
  }

  // Pans, and scrolls both the lanes and the page, as far as it takes.
  bringIntoView(slice) {
    const { top, height, trace } = slice.track;
    const fromNs = this.startNs - trace.shiftNs;
    if (slice.endNs <= fromNs || slice.startNs >= fromNs + this.spanNs) {
      this.show(middleNs(slice) - this.spanNs / 2, this.spanNs);
    }
    const { scroller } = this;
    scroller.scrollTop = clamp(scroller.scrollTop, top + 2 * height - this.heightPx, top - 2 * RULER_PX);
    const pageY = scroller.getBoundingClientRect().top + top - scroller.scrollTop;
    // Its details lie under the lanes. Where both do not fit, the slice stays on screen.
    const panelPx = this.root.querySelector(".selection").getBoundingClientRect().bottom - pageY;
    const belowPx = slice === this.selected ? panelPx + MARGIN_PX : 2 * height;
    scrollBy(0, pageY - clamp(pageY, 2 * RULER_PX, innerHeight - belowPx));
  }

  reveal(slice) {
    if (!slice) return;
    this.select(slice);
    this.bringIntoView(slice);
  }

  // From a button that the new selection replaces, so the keys must go back to the lanes.
  jump(slice) {
    this.reveal(slice);
    this.scroller.focus({ preventScroll: true });
  }

  followLink() {
    this.jump(this.linkTarget);
  }

  // From elsewhere on the page: the slice fills a third of the width, among its neighbours.
  goTo(slice) {
    if (!slice) return;
    this.root.querySelector("input").value = this.query = "";
    this.showAll();
    this.root.scrollIntoView();
    this.show(middleNs(slice) - 1.5 * slice.durNs, 3 * slice.durNs);
    this.jump(slice);
  }

  move(along, down) {
    const { selected, rowTracks } = this;
    if (!selected) {
      const track = rowTracks.find(({ isIdle }) => !isIdle);
      this.reveal(track?.row.nearest(this.startNs - track.trace.shiftNs));
    } else if (along) {
      const { slices } = selected.track.row;
      this.reveal(slices[slices.indexOf(selected) + along]);
    } else {
      const track = rowTracks[rowTracks.indexOf(selected.track) + down];
      this.reveal(track?.row.nearest(middleNs(selected) - track.trace.shiftNs));
    }
  }

  search(text) {
    this.query = text.trim();
    this.findMatches();
    const { matches, startNs } = this;
    const first = matches.find((slice) => slice.endNs + slice.track.trace.shiftNs > startNs) ?? matches[0];
    if (first) this.bringIntoView(first);
  }

  findMatches() {
    const { query, step } = this;
    const hasText = textMatcher(query);
    const isMatch = (slice) => slice.chrome && hasText(slice) && (step < 0 || isInStep(slice, this));
    for (const track of this.rowTracks) {
      track.matches = query ? new Row(track.row.slices.filter(isMatch)) : null;
    }
    this.matches = this.rowTracks.flatMap((track) => track.matches?.slices ?? []);
    this.matches.sort((a, b) => a.startNs + a.track.trace.shiftNs - b.startNs - b.track.trace.shiftNs);
    const count = this.matches.length;
    const summary = `${count.toLocaleString("en")} ${count === 1 ? "match" : "matches"}`;
    this.root.querySelector(".matches").value = query ? summary + (step < 0 ? "" : " in this step") : "";
    this.redraw();
  }

  nextMatch(direction) {
    const { matches } = this;
    const index = matches.indexOf(this.selected);
    const slice = matches.at(index < 0 ? Math.min(direction, 0) : (index + direction) % matches.length);
    this.reveal(slice);
    if (slice && slice.durNs * this.pxPerNs < HIT_SLACK_PX) {
      this.focusSelection();
      this.zoom(8);
    }
  }
}

const middleNs = (slice) => (slice.startNs + slice.endNs) / 2 + slice.track.trace.shiftNs;
