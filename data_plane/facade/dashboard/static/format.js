// Formats numbers and times for display.

export function format(value) {
  const digits = value < 1 ? 2 : value < 100 ? 1 : 0;
  return Number(value).toLocaleString("en", { maximumFractionDigits: digits });
}

export const counted = (count, noun) => `${format(count)} ${noun}${Number(count) === 1 ? "" : "s"}`;

export const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");

// Takes seconds, or a duration such as "1.5s".
export function span(duration) {
  const seconds = parseFloat(duration ?? 0);
  return seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${format(seconds)} s`;
}

export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return `${isToday ? "" : `${date.toLocaleDateString("sv")} `}${date.toLocaleTimeString("sv")}`;
}

// The length of a period, rounded down.
export function period(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} minutes` : `${Math.floor(seconds / 3600)} hours`;
}

// Natural sort order: engine-2 comes before engine-10.
export const naturally = new Intl.Collator("en", { numeric: true }).compare;
