// This script draws the dashboard from the admin port's /overview and /requests.
// Names come from clients and workers, so this file makes only text nodes, and never parses HTML.

const REFRESH_MS = 2000;
const $ = (id) => document.getElementById(id);
// These are the keys of the records whose details are shown.
const openRecords = new Set();
let causeMeanings = {};
// This is the JSON of the records on the page. The table is drawn again only when they change.
let drawnRecords = "";
// Refreshes are numbered, so that a slow answer cannot overwrite a newer one.
let latestRefresh = 0;
let refreshTimer;

const formatCount = (n) => (n == null ? "–" : n.toLocaleString("en"));
const formatShare = (part, whole) => (whole ? `${((100 * (part ?? 0)) / whole).toFixed(1)}%` : "–");
const formatDuration = (s) => (s == null ? "–" : s < 1 ? `${+(1000 * s).toPrecision(3)} ms` : `${+s.toPrecision(3)} s`);
const formatTime = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
const inWords = (name) => name.replaceAll("_", " ");

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const styled = (className, ...children) => element("span", { className }, ...children);

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS($("hits").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Fill a table with a row for each item. `columns` maps each title to a function that gives a cell.
// A title that begins with # marks a column of numbers. `rows` may restyle a row, or add rows after it.
function fillTable(table, columns, items, { empty = "", rows = (row) => [row] } = {}) {
  const titles = Object.keys(columns);
  const line = (tag, content) =>
    element("tr", {}, ...titles.map((t) => element(tag, { className: t[0] === "#" ? "number" : "" }, content(t))));
  table.replaceChildren(
    line("th", (title) => title.replace("#", "")),
    ...items.flatMap((item) => rows(line("td", (title) => columns[title](item) ?? "–"), item)),
    ...(items.length ? [] : [fullWidthRow("dim", titles.length, empty)]),
  );
  return table;
}

const fullWidthRow = (className, colSpan, ...children) => element("tr", { className }, element("td", { colSpan }, ...children));

// Draw a time series. `lines` maps each line's CSS class to a function that gives a bucket's value.
// A line is interrupted where its points are more than three buckets apart.
function drawChart(svg, { series, time, bucket_seconds: step }, lines, ticks, label, scale = (value) => value) {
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
  svg.replaceChildren(...parts);
}

function drawCharts(overview) {
  const { total, series } = overview;
  $("hit-rate").textContent = formatShare(total.cached_tokens, total.prompt_tokens);
  $("first-token").textContent = formatDuration(total.p50);
  const rate = (name) => (one) => one[name] / one.prompt_tokens;
  const hits = { second: rate("best_tokens"), first: rate("cached_tokens") };
  drawChart($("hits"), overview, hits, [0, 0.25, 0.5, 0.75, 1], (value) => `${100 * value}%`);
  const times = [total.p50 ?? 0.1, ...series.flatMap((one) => (one.p50 ? [one.p50, one.p90] : []))].map(Math.log10);
  const least = Math.floor(Math.min(...times));
  const decades = Array.from({ length: Math.floor(Math.max(...times)) + 2 - least }, (_, n) => 10 ** (least + n));
  drawChart($("times"), overview, { second: (one) => one.p90, first: (one) => one.p50 }, decades, formatDuration, Math.log10);
}

function drawCauses(causes) {
  causeMeanings = Object.fromEntries(causes.map((one) => [one.cause, one.meaning]));
  if ($("cause").length === 1) $("cause").append(...causes.map(({ cause }) => new Option(inWords(cause), cause)));
  const most = Math.max(1, ...causes.map((one) => one.tokens));
  const bar = ({ tokens }) => {
    const node = element("div", { className: "bar", hidden: !tokens });
    node.style.width = `${(100 * tokens) / most}%`;
    return node;
  };
  fillTable($("causes"), {
    Cause: (one) => element("span", { title: one.meaning, className: one.requests || one.tokens ? "" : "dim" }, inWords(one.cause)),
    "": bar,
    "#Tokens": (one) => formatCount(one.tokens),
    "#Requests": (one) => formatCount(one.requests),
  }, causes);
}

// Describe a worker's view by the first of its ranks that is not exact.
function viewCell({ listeners }) {
  if (!listeners.length) return styled("warn", "no events");
  const inexact = listeners.find((one) => one.view !== "exact");
  return inexact ? styled("", styled("warn", inexact.view), styled("dim", `: ${inexact.reason}`)) : styled("good", "exact");
}

function drawWorkers(workers) {
  fillTable($("workers"), {
    Worker: (one) => one.url,
    State: (one) => {
      if (!one.up) return styled("bad", `down: ${one.problem ?? "not yet asked"}`);
      return one.cordoned ? styled("dim", "cordoned") : styled("good", "up");
    },
    Engine: (one) => (one.models.length ? one.engine : null),
    Role: (one) => (one.transfer_problem ? styled("warn", one.role) : one.role),
    Models: (one) => one.models.join(", "),
    View: viewCell,
    "#Blocks": (one) => formatCount(one.listeners.reduce((sum, { blocks }) => sum + blocks, 0)),
    "#Requests": (one) => formatCount(one.requests_in_flight + one.other_requests),
    "#Queued tokens": (one) => formatCount(one.queued_tokens),
  }, workers, { empty: "There are no workers." });
}

function drawTenants(tenants) {
  $("tenancy").hidden = !tenants.length;
  fillTable($("tenants"), {
    Tenant: (one) => one.name,
    "#Requests": (one) => formatCount(one.requests),
    "#Failed or refused": (one) => formatCount(one.failures ?? 0),
    "#In flight": (one) => formatCount(one.in_flight),
    "#Prompt tokens": (one) => formatCount(one.prompt_tokens ?? 0),
    "#Hit rate": (one) => formatShare(one.cached_tokens, one.prompt_tokens),
  }, tenants.sort((a, b) => b.requests - a.requests));
}

// Return sentences about the legs of a request whose blocks came from another worker.
function legNotes({ worker, prefill_worker, prefill_seconds, pulled_from, transferred_tokens }) {
  const moved = `${formatCount(transferred_tokens)} tokens`;
  if (pulled_from) return [`${worker} pulled ${moved} from ${pulled_from}.`];
  if (!prefill_worker) return [];
  return [`Prefill on ${prefill_worker}, until ${formatDuration(prefill_seconds)}. Decode on ${worker}, which fetched ${moved}.`];
}

// Return the table of the ways that were weighed for a request, in a fleet that has transfers.
function estimateTables({ estimates, prefill_worker, pulled_from }) {
  if (!estimates.length) return [];
  const taken = prefill_worker ? "prefill" : pulled_from ? "pull" : null;
  return [fillTable(element("table"), {
    Way: (one) => ({ prefill: "remote prefill", pull: "pull" })[one.transfer] ?? "compute locally",
    Worker: (one) => one.worker,
    "Blocks from": (one) => one.source,
    "#Delay": (one) => formatDuration(one.seconds),
    "#Cost": (one) => formatCount(Math.round(one.cost)),
  }, estimates, { rows: (row, one) => [Object.assign(row, { className: one.transfer === taken ? "chosen" : "" })] })];
}

function workerCell({ worker, prefill_worker, pulled_from }) {
  if (!prefill_worker && !pulled_from) return worker;
  return styled("", worker, styled("dim", prefill_worker ? `, prefilled on ${prefill_worker}` : `, pulled from ${pulled_from}`));
}

// Return the row that shows a request's attempts, its missed tokens and the workers' scores.
function detailsRow(record) {
  const notes = [
    `${record.request_id}: ${record.route}, ${record.model ?? "not routed"}`,
    ...record.failed_attempts.map((one) => `Tried ${one.worker}: ${one.outcome}`),
    ...legNotes(record),
    ...Object.entries(record.missed_tokens).map(([cause, n]) => `${formatCount(n)} tokens: ${causeMeanings[cause]}`),
  ];
  const scores = fillTable(element("table"), {
    Worker: (one) => one.worker,
    View: (one) => one.view,
    "#Cached": (one) => formatCount(one.cached_tokens),
    "#Credited": (one) => formatCount(one.likely_tokens),
    "#Requests": (one) => formatCount(one.requests),
    "#Queued tokens": (one) => formatCount(one.queued_tokens),
    "#Cost": (one) => one.cost?.toLocaleString("en", { maximumFractionDigits: 1 }) ?? "busy",
  }, [...record.scores].sort((a, b) => (a.cost ?? Number.MAX_VALUE) - (b.cost ?? Number.MAX_VALUE)), {
    empty: "No worker was chosen.",
    rows: (row, one) => [Object.assign(row, { className: one.worker === (record.prefill_worker ?? record.worker) ? "chosen" : "" })],
  });
  return fullWidthRow("details", 10, ...notes.map((note) => element("p", {}, note)), scores, ...estimateTables(record));
}

function outcomeCell({ status, error, cause, cached_tokens }) {
  if (status === 499) return styled("dim", "the client left");
  if (status !== 200 || error) return styled("bad", `${status} ${inWords(error ?? "")}`);
  if (cause) return inWords(cause);
  // A request without a cause or a count, such as one to /tokenize, has not used the cache.
  return cached_tokens === null ? styled("dim", "served") : styled("good", "full hit");
}

function drawDecisions(records) {
  const key = (record) => `${record.time} ${record.request_id}`;
  const toggle = (record) => {
    if (!openRecords.delete(key(record))) openRecords.add(key(record));
    drawDecisions(records);
    $("decisions").querySelectorAll("button")[records.indexOf(record)].focus();
  };
  fillTable($("decisions"), {
    Time: (one) => formatTime(one.time),
    Request: (one) => element("button", { onclick: () => toggle(one), ariaExpanded: openRecords.has(key(one)) }, one.request_id),
    Tenant: (one) => one.tenant,
    Worker: workerCell,
    "#Prompt": (one) => formatCount(one.prompt_tokens),
    "#Best": (one) => formatCount(one.best_tokens),
    "#Predicted": (one) => formatCount(one.predicted_tokens),
    "#Reported": (one) => formatCount(one.cached_tokens),
    "#First token": (one) => formatDuration(one.first_token_seconds),
    Cause: outcomeCell,
  }, records, { empty: "There are none.", rows: (row, one) => (openRecords.has(key(one)) ? [row, detailsRow(one)] : [row]) });
}

// Fetch JSON from the admin port, and show the form for the token if the gateway asks for one.
async function fetchJson(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const answer = await fetch(path, { headers, signal: AbortSignal.timeout(5 * REFRESH_MS) });
  $("login").hidden = answer.status !== 401;
  if (answer.status === 401) throw new Error(token ? "That is not the token." : "");
  if (!answer.ok) throw new Error(`The gateway answered ${answer.status}.`);
  return answer.json();
}

async function refresh() {
  const thisRefresh = ++latestRefresh;
  clearTimeout(refreshTimer);
  let problems;
  try {
    const query = new URLSearchParams({ limit: 30, request_id: $("search").value.trim(), cause: $("cause").value });
    const overview = await fetchJson("overview");
    const records = await fetchJson(`requests?${query}`);
    if (thisRefresh !== latestRefresh) return;
    const { workers, replicas, total } = overview;
    problems = overview.problems;
    $("summary").textContent = [
      `${workers.filter((one) => one.up).length} of ${workers.length} workers up`,
      `policy ${overview.policy}`,
      ...(replicas > 1 ? [`one of ${replicas} replicas`] : []),
      `${formatCount(total.requests ?? 0)} requests in the last 15 minutes`,
    ].join(" · ");
    drawCharts(overview);
    drawCauses(overview.causes);
    drawWorkers(workers);
    drawTenants(overview.tenants);
    // The list is not updated while a record is open, so that the record stays in view.
    const recordsJson = JSON.stringify(records);
    if (!openRecords.size && recordsJson !== drawnRecords) {
      drawnRecords = recordsJson;
      drawDecisions(records);
    }
    document.querySelector("main").hidden = false;
  } catch (error) {
    if (thisRefresh !== latestRefresh) return;
    problems = [error.constructor === Error ? error.message : "The gateway does not answer; this page is out of date."];
  }
  $("problems").replaceChildren(...problems.filter(Boolean).map((text) => element("li", {}, text)));
  refreshTimer = setTimeout(refresh, REFRESH_MS);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.replace(/[^!-~]/g, ""));
  refresh();
};
$("search").oninput = $("cause").onchange = () => {
  openRecords.clear();
  drawnRecords = "";
  refresh();
};
refresh();
