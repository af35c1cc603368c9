// Draws the hit rate and the time to the first token.

import { $, show, svgElement } from "./dom.js";
import { formatDuration, formatShare, formatTime } from "./format.js";

// Draw a time series. `lines` maps each line's CSS class to a function that gives a bucket's value.
// A line is interrupted where its points are more than three buckets apart.
function drawChart(id, { series, time, bucket_seconds: step }, lines, ticks, label, scale = (value) => value) {
  const [left, right, upper, lower] = [52, 414, 8, 214];
  const start = Math.min(series[0]?.time ?? time, time - 60);
  const x = (t) => left + ((right - left) * (t - start)) / (time - start);
  const [least, most] = [scale(ticks[0]), scale(ticks.at(-1))];
  const y = (value) => lower - (lower - upper) * Math.min(Math.max((scale(value) - least) / (most - least), 0), 1);
  const parts = ticks.flatMap((value) => [
    svgElement("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svgElement("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  parts.push(svgElement("text", { x: left, y: 232 }, formatTime(start)));
  parts.push(svgElement("text", { x: right, y: 232, "text-anchor": "end" }, formatTime(time)));
  for (const [name, valueOf] of Object.entries(lines)) {
    const points = series.filter((one) => Number.isFinite(valueOf(one)));
    const moves = points.map((one, n) => {
      const joined = n && one.time - points[n - 1].time <= 3 * step;
      return `${joined ? "L" : "M"}${x(one.time)} ${y(valueOf(one))}h0`;
    });
    parts.push(svgElement("path", { class: name, d: moves.join("") }));
  }
  show(id, parts);
}

export function drawCharts(overview) {
  const { total, series } = overview;
  show("hit-rate", formatShare(total.cached_tokens, total.prompt_tokens));
  show("first-token", formatDuration(total.p50));
  $("no-first-tokens").hidden = total.p50 != null;
  const rate = (name) => (one) => one[name] / one.prompt_tokens;
  const hits = { second: rate("best_tokens"), first: rate("cached_tokens") };
  drawChart("hits", overview, hits, [0, 0.25, 0.5, 0.75, 1], (value) => `${100 * value}%`);
  const times = [total.p50 ?? 0.1, ...series.flatMap((one) => (one.p50 ? [one.p50, one.p90] : []))].map(Math.log10);
  const least = Math.floor(Math.min(...times));
  const decades = Array.from({ length: Math.floor(Math.max(...times)) + 2 - least }, (_, n) => 10 ** (least + n));
  drawChart("times", overview, { second: (one) => one.p90, first: (one) => one.p50 }, decades, formatDuration, Math.log10);
}
