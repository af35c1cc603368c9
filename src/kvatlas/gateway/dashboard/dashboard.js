// Names come from clients and workers, so this file makes only text nodes, and never parses HTML.

const REFRESH_MS = 2000;
const $ = (id) => document.getElementById(id);
const opened = new Set();
let meanings = {}, drawn = "", turn = 0, timer;

const count = (n) => (n == null ? "–" : n.toLocaleString("en"));
const share = (part, whole) => (whole ? `${((100 * (part ?? 0)) / whole).toFixed(1)}%` : "–");
const duration = (s) => (s == null ? "–" : s < 1 ? `${+(1000 * s).toPrecision(3)} ms` : `${+s.toPrecision(3)} s`);
const clock = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
const words = (name) => name.replaceAll("_", " ");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const styled = (className, ...children) => element("span", { className }, ...children);

function shape(tag, attributes, ...children) {
  const made = document.createElementNS($("hits").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A title that begins with # is that of a column of numbers.
function fill(table, columns, items, { empty = "", rows = (row) => [row] } = {}) {
  const titles = Object.keys(columns);
  const line = (tag, content) =>
    element("tr", {}, ...titles.map((t) => element(tag, { className: t[0] === "#" ? "number" : "" }, content(t))));
  table.replaceChildren(
    line("th", (title) => title.replace("#", "")),
    ...items.flatMap((item) => rows(line("td", (title) => columns[title](item) ?? "–"), item)),
    ...(items.length ? [] : [wide("dim", titles.length, empty)]),
  );
  return table;
}

const wide = (className, colSpan, ...children) => element("tr", { className }, element("td", { colSpan }, ...children));

function chart(svg, { series, time, bucket_seconds: step }, lines, ticks, label, scale = (value) => value) {
  const [left, right, upper, lower] = [52, 414, 8, 214];
  const start = Math.min(series[0]?.time ?? time, time - 60);
  const x = (t) => left + ((right - left) * (t - start)) / (time - start);
  const [least, most] = [scale(ticks[0]), scale(ticks.at(-1))];
  const y = (value) => lower - (lower - upper) * Math.min(Math.max((scale(value) - least) / (most - least), 0), 1);
  const parts = ticks.flatMap((value) => [
    shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  parts.push(shape("text", { x: left, y: 232 }, clock(start)));
  parts.push(shape("text", { x: right, y: 232, "text-anchor": "end" }, clock(time)));
  for (const [name, valueOf] of Object.entries(lines)) {
    const points = series.filter((one) => Number.isFinite(valueOf(one)));
    const moves = points.map((one, n) => {
      const joined = n && one.time - points[n - 1].time <= 3 * step;
      return `${joined ? "L" : "M"}${x(one.time)} ${y(valueOf(one))}h0`;
    });
    parts.push(shape("path", { class: name, d: moves.join("") }));
  }
  svg.replaceChildren(...parts);
}

function drawCharts(overview) {
  const { total, series } = overview;
  $("hit-rate").textContent = share(total.cached_tokens, total.prompt_tokens);
  $("first-token").textContent = duration(total.p50);
  const rate = (name) => (one) => one[name] / one.prompt_tokens;
  const hits = { second: rate("best_tokens"), first: rate("cached_tokens") };
  chart($("hits"), overview, hits, [0, 0.25, 0.5, 0.75, 1], (value) => `${100 * value}%`);
  const times = [total.p50 ?? 0.1, ...series.flatMap((one) => (one.p50 ? [one.p50, one.p90] : []))].map(Math.log10);
  const least = Math.floor(Math.min(...times));
  const decades = Array.from({ length: Math.floor(Math.max(...times)) + 2 - least }, (_, n) => 10 ** (least + n));
  chart($("times"), overview, { second: (one) => one.p90, first: (one) => one.p50 }, decades, duration, Math.log10);
}

function drawCauses(causes) {
  meanings = Object.fromEntries(causes.map((one) => [one.cause, one.meaning]));
  if ($("cause").length === 1) $("cause").append(...causes.map(({ cause }) => new Option(words(cause), cause)));
  const most = Math.max(1, ...causes.map((one) => one.tokens));
  const bar = ({ tokens }) => {
    const made = element("div", { className: "bar", hidden: !tokens });
    made.style.width = `${(100 * tokens) / most}%`;
    return made;
  };
  fill($("causes"), {
    Cause: (one) => element("span", { title: one.meaning, className: one.requests || one.tokens ? "" : "dim" }, words(one.cause)),
    "": bar,
    "#Tokens": (one) => count(one.tokens),
    "#Requests": (one) => count(one.requests),
  }, causes);
}

function view({ listeners }) {
  if (!listeners.length) return styled("warn", "no events");
  const unsure = listeners.find((one) => one.view !== "exact");
  return unsure ? styled("", styled("warn", unsure.view), styled("dim", `: ${unsure.reason}`)) : styled("good", "exact");
}

function drawWorkers(workers) {
  fill($("workers"), {
    Worker: (one) => one.url,
    State: (one) => (one.up ? styled("good", "up") : styled("bad", `down: ${one.problem ?? "not yet asked"}`)),
    Engine: (one) => (one.models.length ? one.engine : null),
    Models: (one) => one.models.join(", "),
    View: view,
    "#Blocks": (one) => count(one.listeners.reduce((sum, { blocks }) => sum + blocks, 0)),
    "#Requests": (one) => count(one.requests_in_flight + one.other_requests),
    "#Queued tokens": (one) => count(one.queued_tokens),
  }, workers, { empty: "There are no workers." });
}

function drawTenants(tenants) {
  $("tenancy").hidden = !tenants.length;
  fill($("tenants"), {
    Tenant: (one) => one.name,
    "#Requests": (one) => count(one.requests),
    "#Failed or refused": (one) => count(one.failures ?? 0),
    "#In flight": (one) => count(one.in_flight),
    "#Prompt tokens": (one) => count(one.prompt_tokens ?? 0),
    "#Hit rate": (one) => share(one.cached_tokens, one.prompt_tokens),
  }, tenants.sort((a, b) => b.requests - a.requests));
}

function details(story) {
  const notes = [
    `${story.request_id}: ${story.route}, ${story.model ?? "not routed"}`,
    ...story.failed_attempts.map((one) => `Tried ${one.worker}: ${one.outcome}`),
    ...Object.entries(story.missed_tokens).map(([cause, n]) => `${count(n)} tokens: ${meanings[cause]}`),
  ];
  const scores = fill(element("table"), {
    Worker: (one) => one.worker,
    View: (one) => one.view,
    "#Cached": (one) => count(one.cached_tokens),
    "#Credited": (one) => count(one.likely_tokens),
    "#Requests": (one) => count(one.requests),
    "#Queued tokens": (one) => count(one.queued_tokens),
    "#Cost": (one) => one.cost?.toLocaleString("en", { maximumFractionDigits: 1 }) ?? "busy",
  }, [...story.scores].sort((a, b) => (a.cost ?? Number.MAX_VALUE) - (b.cost ?? Number.MAX_VALUE)), {
    empty: "No worker was chosen.",
    rows: (row, one) => [Object.assign(row, { className: one.worker === story.worker ? "chosen" : "" })],
  });
  return wide("details", 10, ...notes.map((note) => element("p", {}, note)), scores);
}

function outcome({ status, error, cause }) {
  if (status === 499) return styled("dim", "the client left");
  if (status !== 200 || error) return styled("bad", `${status} ${words(error ?? "")}`);
  return cause ? words(cause) : styled("good", "full hit");
}

function drawDecisions(stories) {
  const key = (story) => `${story.time} ${story.request_id}`;
  const toggle = (story) => {
    if (!opened.delete(key(story))) opened.add(key(story));
    drawDecisions(stories);
    $("decisions").querySelectorAll("button")[stories.indexOf(story)].focus();
  };
  fill($("decisions"), {
    Time: (one) => clock(one.time),
    Request: (one) => element("button", { onclick: () => toggle(one), ariaExpanded: opened.has(key(one)) }, one.request_id),
    Tenant: (one) => one.tenant,
    Worker: (one) => one.worker,
    "#Prompt": (one) => count(one.prompt_tokens),
    "#Best": (one) => count(one.best_tokens),
    "#Predicted": (one) => count(one.predicted_tokens),
    "#Reported": (one) => count(one.cached_tokens),
    "#First token": (one) => duration(one.first_token_seconds),
    Cause: outcome,
  }, stories, { empty: "There are none.", rows: (row, one) => (opened.has(key(one)) ? [row, details(one)] : [row]) });
}

async function get(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const answer = await fetch(path, { headers, signal: AbortSignal.timeout(5 * REFRESH_MS) });
  $("login").hidden = answer.status !== 401;
  if (answer.status === 401) throw new Error(token ? "That is not the token." : "");
  if (!answer.ok) throw new Error(`The gateway answered ${answer.status}.`);
  return answer.json();
}

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  let problems;
  try {
    const query = new URLSearchParams({ limit: 30, request_id: $("search").value.trim(), cause: $("cause").value });
    const overview = await get("overview");
    const stories = await get(`requests?${query}`);
    if (mine !== turn) return;
    const { workers, replicas, total } = overview;
    problems = overview.problems;
    $("summary").textContent = [
      `${workers.filter((one) => one.up).length} of ${workers.length} workers up`,
      `policy ${overview.policy}`,
      ...(replicas > 1 ? [`one of ${replicas} replicas`] : []),
      `${count(total.requests ?? 0)} requests in the last 15 minutes`,
    ].join(" · ");
    drawCharts(overview);
    drawCauses(overview.causes);
    drawWorkers(workers);
    drawTenants(overview.tenants);
    // The list holds still while a decision is open.
    if (!opened.size && drawn !== (drawn = JSON.stringify(stories))) drawDecisions(stories);
    document.querySelector("main").hidden = false;
  } catch (error) {
    if (mine !== turn) return;
    problems = [error.constructor === Error ? error.message : "The gateway does not answer; this page is out of date."];
  }
  $("problems").replaceChildren(...problems.filter(Boolean).map((text) => element("li", {}, text)));
  timer = setTimeout(refresh, REFRESH_MS);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.replace(/[^!-~]/g, ""));
  refresh();
};
$("search").oninput = $("cause").onchange = () => {
  opened.clear();
  drawn = "";
  refresh();
};
refresh();
