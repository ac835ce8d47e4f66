// Figures as text, and elements whose content is only ever text.

function scaled(value, units, digits) {
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit < units.length - 1; unit++) value /= 1000;
  return `${Number(value.toPrecision(digits))} ${units[unit]}`;
}

const formatNs = (ns, digits = 3) => scaled(ns, ["ns", "us", "ms", "s"], digits);
const formatBytes = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"], 3);
const shortened = (text, chars) => (text.length > chars ? `${text.slice(0, chars - 1)}…` : text);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}
