// Writes numbers, times and names for people.

export const formatCount = (n) => (n == null ? "–" : n.toLocaleString("en"));
export const counted = (n, noun) => `${formatCount(n)} ${noun}${n === 1 ? "" : "s"}`;
export const formatShare = (part, whole) => (whole ? `${((100 * (part ?? 0)) / whole).toFixed(1)}%` : "–");
export const formatDuration = (s) =>
  s == null ? "–" : s < 1 ? `${+(1000 * s).toPrecision(3)} ms` : `${+s.toPrecision(3)} s`;
export const formatTime = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
export const inWords = (name) => name.replaceAll("_", " ");
export const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
