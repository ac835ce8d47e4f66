// What the tooltip and the selection panel say about a slice.

const CATEGORY_WORDS = {
  cpu_op: "operator",
  user_annotation: "region",
  gpu_user_annotation: "region",
  python_function: "Python call",
  cuda_runtime: "runtime call",
  gpu_memcpy: "copy",
  gpu_memset: "fill",
  other: "event",
  idle: "no work on this lane",
};

const categoryWord = (slice) => CATEGORY_WORDS[slice.category] ?? slice.category;

function tooltipText(slice) {
  const shapes = (slice.args["Input Dims"] ?? []).filter((shape) => shape?.length);
  return [
    shortened(slice.name, 240),
    `${formatNs(slice.endNs - slice.startNs)} · ${categoryWord(slice)}`,
    shortened(shapes.map((shape) => JSON.stringify(shape)).join(" "), 160),
  ].join("\n").trimEnd();
}

function selectionPanel(slice, linked, followLink) {
  const { trace, lane } = slice.track;
  const facts = [
    ["duration", formatNs(slice.endNs - slice.startNs)],
    ["start", formatNs(slice.startNs, 12)],
    ["kind", categoryWord(slice)],
    ["lane", `${trace.label} · ${lane.title}`],
    ...Object.entries(slice.args).filter(([name]) => name !== "External id"),
  ];
  const list = element("dl", "", { className: "facts" });
  for (const [name, value] of facts) {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    list.appendChild(element("div")).append(element("dt", name), element("dd", shortened(text, 400)));
  }
  const parts = [element("code", slice.name), list];
  if (linked.length) {
    const target = slice.category === "cuda_runtime" ? categoryWord(linked[0]) : "launch";
    const more = linked.length > 1 ? ` (first of ${linked.length})` : "";
    const text = `Go to ${target}: ${shortened(linked[0].name, 60)}${more}`;
    parts.push(element("button", text, { onclick: followLink }));
  }
  return parts;
}
