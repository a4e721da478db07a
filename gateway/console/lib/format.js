// Values in words. Times are shown as they were recorded, never as "ago": the two clocks may disagree.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const calendar = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium" });
export const NOTHING = "–";

export function number(value) {
  if (typeof value !== "number") return value == null ? NOTHING : String(value);
  if (value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15)) return value.toExponential(1);
  return (Math.abs(value) >= 1000 ? whole : short).format(value);
}

export const score = (value) => (typeof value === "number" && Math.abs(value) <= 1 ? value.toFixed(3) : number(value));
export const roughly = (value) => (value == null ? NOTHING : (value >= 10 ? whole : brief).format(value));
export const count = (n, one, many = `${one}s`) => `${whole.format(n)} ${n === 1 ? one : many}`;
export const percent = (share) => (share == null ? NOTHING : `${roughly(share * 100)}%`);
export const milliseconds = (value) => (value == null ? NOTHING : `${roughly(value)} ms`);
export const words = (name) => name.replaceAll("_", " ").trim();
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const isNumeric = (type) => type === "int" || type === "float";
export const isOwn = (column) => column.startsWith("_");

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${roughly(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : count(Math.round(seconds / 86400), "day");
}

export function time(value) {
  const date = new Date(value ?? NaN);
  if (Number.isNaN(date.getTime())) return String(value ?? NOTHING);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? clock.format(date) : `${calendar.format(date)}, ${clock.format(date)}`;
}

/** The time of day if it is today, and else only the date. */
export const briefTime = (value) => time(value).split(", ")[0];

export const epochSeconds = (text) => Date.parse(text) / 1000;

export function cell(value, type) {
  if (value == null) return NOTHING;
  if (type === "time") return time(value);
  if (type === "bool") return value ? "yes" : "no";
  if (Array.isArray(value)) return count(value.length, "sample");
  // A whole number may be an id or a year.
  return type === "float" ? number(value) : String(value);
}
