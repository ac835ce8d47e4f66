// Draws a Timeline on its canvas. A frame costs what the screen is wide, not what the trace is long.

const RULER_PX = 22;
const MARGIN_PX = 6;
const FONT = "11px ui-monospace, Menlo, Consolas, monospace";
// Narrower slices merge with their neighbours.
const DENSE_PX = 1.5;
const HUES = [210, 28, 150, 275, 48, 185, 335, 100, 240, 8];
const PLAIN = new Set(["step", "python_function", "gpu_user_annotation", "other"]);

class Painter {
  constructor(canvas, timeline) {
    this.canvas = canvas;
    this.timeline = timeline;
    this.pen = canvas.getContext("2d", { alpha: false });
    this.readTheme();
  }

  readTheme() {
    const style = getComputedStyle(document.documentElement);
    const read = (name) => style.getPropertyValue(`--${name}`).trim();
    const names = ["page", "panel", "rule", "text", "muted", "link", "warn", "dense", "plain-slice"];
    this.colours = Object.fromEntries(names.map((name) => [name, read(name)]));
    this.palette = HUES.map((hue) => `hsl(${hue} ${read("slice-saturation")} ${read("slice-lightness")})`);
    this.colourByName = new Map();
    const tile = element("canvas", "", { width: 5, height: 5 }).getContext("2d");
    tile.fillStyle = this.colours.warn;
    for (let i = 0; i < 5; i++) tile.fillRect(i, 4 - i, 1, 1);
    this.hatching = this.pen.createPattern(tile.canvas, "repeat");
  }

  paint() {
    const { canvas, pen, timeline } = this;
    const { widthPx, heightPx, scrollPx } = timeline;
    const [width, height] = [widthPx, heightPx].map((px) => Math.round(px * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    canvas.style.height = `${heightPx}px`;
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.font = FONT;
    pen.textBaseline = "middle";
    this.charPx = pen.measureText("0").width;
    this.fill(this.colours.page, 0, 0, widthPx, heightPx);
    const ticks = this.ticks();
    for (const { x } of ticks) this.fill(this.colours.panel, x, 0, 1, heightPx);
    pen.save();
    pen.translate(0, -scrollPx);
    for (const track of timeline.tracks) {
      if (track.top + track.height < scrollPx || track.top > scrollPx + heightPx) continue;
      if (track.title !== undefined) this.heading(track);
      else if (track.curve) this.memory(track);
      else this.slices(track);
    }
    if (timeline.selected) this.selection(timeline.selected);
    pen.restore();
    this.ruler(ticks);
  }

  fill(colour, x, y, width, height) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(x, y, width, height);
  }

  write(colour, text, x, y, maxPx) {
    this.pen.fillStyle = colour;
    this.pen.fillText(text, x, y, maxPx);
  }

  ticks() {
    const { startNs, spanNs, widthPx } = this.timeline;
    const roughNs = Math.max((spanNs * 100) / widthPx, 1);
    const power = 10 ** Math.floor(Math.log10(roughNs));
    const stepNs = power * [1, 2, 5, 10].find((factor) => factor * power >= roughNs);
    const ticks = [];
    for (let n = Math.ceil(startNs / stepNs); n * stepNs <= startNs + spanNs; n++) {
      ticks.push({ x: Math.round(this.timeline.xAt(n * stepNs)), text: formatNs(n * stepNs, 12) });
    }
    return ticks;
  }

  ruler(ticks) {
    const { colours } = this;
    this.fill(colours.panel, 0, 0, this.timeline.widthPx, RULER_PX);
    for (const { x, text } of ticks) {
      this.fill(colours.muted, x, 5, 1, RULER_PX - 5);
      this.write(colours.muted, text, x + 4, RULER_PX / 2);
    }
  }

  heading({ title, top, height, isTrace }) {
    const { colours, pen } = this;
    const { widthPx } = this.timeline;
    if (isTrace) {
      this.fill(colours.panel, 0, top, widthPx, height);
      this.fill(colours.muted, 0, top, widthPx, 1);
      pen.font = `bold ${FONT}`;
    }
    this.write(isTrace ? colours.text : colours.muted, title, MARGIN_PX, top + height - 10);
    pen.font = FONT;
  }

  slices(track) {
    this.pen.globalAlpha = track.matches ? 0.25 : 1;
    this.row(track, track.row, this.colours.dense);
    this.pen.globalAlpha = 1;
    if (track.matches) this.row(track, track.matches, this.colours.link);
  }

  row({ top, height, trace, isIdle }, { slices, startsNs, endsNs }, denseColour) {
    const { timeline, colours } = this;
    const fromNs = timeline.nsAt(0) - trace.shiftNs;
    const pxPerNs = timeline.pxPerNs;
    let [denseLeft, denseRight] = [0, 0];
    const flush = () => {
      if (denseRight === denseLeft) return;
      // Merged gaps hide the work between them, so they get a thin line and no hatching.
      if (isIdle) this.fill(colours.warn, denseLeft, top + 3, denseRight - denseLeft, 1);
      else this.fill(denseColour, denseLeft, top, denseRight - denseLeft, height - 1);
    };
    for (let i = bisect(endsNs, fromNs); i < slices.length; ) {
      const left = Math.max((startsNs[i] - fromNs) * pxPerNs, 0);
      if (left > timeline.widthPx) break;
      const width = Math.min((endsNs[i] - fromNs) * pxPerNs, timeline.widthPx) - left;
      if (width < DENSE_PX) {
        if (Math.floor(left) > denseRight) {
          flush();
          denseLeft = Math.floor(left);
        }
        denseRight = Math.floor(left + width) + 1;
        i = bisect(endsNs, fromNs + denseRight / pxPerNs, i + 1);
        continue;
      }
      const slice = slices[i++];
      const colour = isIdle ? this.hatching : this.colourOf(slice);
      this.fill(colour, left, top, width > 4 ? width - 1 : width, height - 1);
      const chars = Math.floor((width - 6) / this.charPx);
      if (chars >= 3 && !isIdle) {
        this.write(colours.text, caption(slice.name, chars), left + 3, top + height / 2, width - 5);
      }
    }
    flush();
  }

  // One name has one colour, in both traces of a pair.
  colourOf({ name, category }) {
    if (PLAIN.has(category)) return this.colours["plain-slice"];
    if (!this.colourByName.has(name)) {
      let hash = 0;
      for (let i = 0; i < name.length; i++) hash = (hash * 31 + name.charCodeAt(i)) % 9973;
      this.colourByName.set(name, this.palette[hash % this.palette.length]);
    }
    return this.colourByName.get(name);
  }

  // A column per pixel, since a path through thousands of points is slow to stroke.
  memory({ curve, trace, top, height }) {
    const { pen, timeline } = this;
    const { timesNs, bytes } = curve;
    const { lowBytes, highBytes } = timeline.memoryScale(curve.name);
    const yAt = (held) => top + Math.round(((highBytes - held) / (highBytes - lowBytes || 1)) * (height - 6));
    const nsAt = (x) => timeline.nsAt(x) - trace.shiftNs;
    const firstX = Math.max(Math.floor(timeline.xAt(trace.shiftNs)), 0);
    const lastX = Math.min(timeline.xAt(trace.shiftNs + trace.endNs), timeline.widthPx);
    let next = bisect(timesNs, nsAt(firstX));
    pen.fillStyle = this.colours.link;
    for (let x = firstX; x <= lastX; x++) {
      let low = bytes[next - 1] ?? 0;
      let high = low;
      for (const untilNs = nsAt(x + 1); next < timesNs.length && timesNs[next] < untilNs; next++) {
        low = Math.min(low, bytes[next]);
        high = Math.max(high, bytes[next]);
      }
      pen.globalAlpha = 0.2;
      pen.fillRect(x, yAt(low), 1, yAt(0) - yAt(low));
      pen.globalAlpha = 1;
      pen.fillRect(x, yAt(high), 1, yAt(low) - yAt(high) + 1);
    }
  }

  selection(selected) {
    const { pen, timeline } = this;
    const box = ({ startNs, endNs, track }) => {
      const [left, right] = [startNs, endNs].map((ns) => timeline.xAt(ns + track.trace.shiftNs));
      const x = clamp(left, -1e5, 1e5);
      return { x, y: track.top, width: Math.max(clamp(right, -1e5, 1e5) - x, 1), height: track.height - 1 };
    };
    const from = box(selected);
    pen.strokeStyle = this.colours.text;
    pen.lineWidth = 2;
    pen.strokeRect(from.x, from.y, from.width, from.height);
    pen.lineWidth = 1;
    for (const to of timeline.linked.slice(0, 200).map(box)) {
      pen.strokeRect(to.x, to.y, to.width, to.height);
      pen.beginPath();
      pen.moveTo(from.x, from.y + from.height / 2);
      pen.lineTo(to.x, to.y + to.height / 2);
      pen.stroke();
    }
  }
}

// In a narrow slice, the prefix that every name shares says nothing.
function caption(name, chars) {
  if (name.length <= chars) return name;
  return shortened(name.replace(/^(aten::|autograd::engine::evaluate_function: |void (at::native::)?)/, ""), chars);
}
