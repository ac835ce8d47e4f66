// Finds slices by what the reader types.

// An operator's place in the user's code.
const SEARCHED_ARGS = ["source", "code", "module", "library", "fused from"];

// Slices that differ only in their numbers share one form, so each form is looked at once.
function textMatcher(text) {
  const wanted = text.trim().toLowerCase();
  const known = new Map();
  return (slice) => {
    const form = slice.form;
    if (!known.has(form)) {
      const texts = [slice.name, ...SEARCHED_ARGS.map((name) => String(form.args?.[name] ?? ""))];
      known.set(form, texts.some((one) => one.toLowerCase().includes(wanted)));
    }
    return known.get(form);
  };
}

// Device work belongs to the step that launched it, since it may run after that has ended.
function isInStep(slice, { step: number, stepSpanNs }) {
  const { trace, lane } = slice.track;
  const step = trace.steps[number] ?? { startNs: -trace.shiftNs, endNs: stepSpanNs - trace.shiftNs };
  const { startNs } = (lane.onDevice && launchOf(slice)) || slice;
  return step.startNs <= startNs && startNs < step.endNs;
}
