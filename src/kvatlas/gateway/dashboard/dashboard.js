// Fetches the admin port's /overview and /requests, and handles what the user does on the page.

import { drawCharts } from "./charts.js";
import { $, show } from "./dom.js";
import { formatTime, inWords } from "./format.js";
import { drawRequests } from "./requests.js";
import { drawCauses, drawDivergences, drawFirstSteps, drawNotices, drawSummary, drawTenants } from "./summary.js";
import { drawWorkers } from "./workers.js";

const REFRESH_MS = 2000;
const FIRST_WORKERS = 10;
const LISTED_REQUESTS = 30;

// These four are kept in the URL, so that a view can be reloaded and passed on.
const IN_URL = ["search", "filter", "workerFilter", "sort"];
const view = {
  ...Object.fromEntries(IN_URL.map((name) => [name, new URLSearchParams(location.search).get(name) ?? ""])),
  workerLimit: FIRST_WORKERS,
  openRecords: new Set(),
  openChecks: new Set(),
};
let overview;
let records = [];
// This is the query that `records` answers. A new query replaces them even while the list is paused.
let recordsQuery;
// Refreshes are numbered, so that a slow answer cannot overwrite a newer one.
let latestRefresh = 0;
let refreshTimer;
let isPointerDown = false;

// New rows would push away what the user is reading, so the list then stands still.
function isListPaused() {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.containsNode($("decisions"), true);
  return view.openRecords.size > 0 || hasSelection || $("decisions").contains(document.activeElement);
}

function drawPause() {
  $("paused").hidden = !isListPaused();
}

function draw() {
  if (!overview) return;
  if (!$("filter-causes").children.length) {
    $("filter-causes").append(...overview.causes.map(({ cause }) => new Option(inWords(cause), cause)));
    $("filter").value = view.filter;
  }
  drawSummary(overview);
  drawNotices(overview);
  drawFirstSteps(overview);
  drawCharts(overview);
  drawCauses(overview.causes);
  drawDivergences(overview.divergences);
  drawWorkers(overview.workers, view);
  drawTenants(overview.tenants);
  drawRequests(records, overview, view);
  drawPause();
  const isFirstDraw = $("content").hidden;
  $("content").hidden = false;
  if (isFirstDraw && (view.search || view.filter)) $("requests").scrollIntoView();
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

function requestsQuery() {
  const filter = ["failed", "diverged"].includes(view.filter) ? { [view.filter]: true } : { cause: view.filter };
  // A shortened id may have been copied with its ellipsis.
  const search = view.search.replace(/(…|\.\.\.)$/, "");
  return `${new URLSearchParams({ limit: LISTED_REQUESTS, search, ...filter })}`;
}

async function refresh() {
  const thisRefresh = ++latestRefresh;
  const query = requestsQuery();
  clearTimeout(refreshTimer);
  const answers = await Promise.all([fetchJson("overview"), fetchJson(`requests?${query}`)]).catch((error) => error);
  if (thisRefresh !== latestRefresh) return;
  refreshTimer = setTimeout(refresh, REFRESH_MS);
  const hasFailed = !Array.isArray(answers);
  $("content").classList.toggle("stale", hasFailed);
  $("summary").classList.toggle("stale", hasFailed);
  if (hasFailed) {
    const cause = answers.constructor === Error ? answers.message : "The gateway does not answer.";
    const age = overview ? ` This page is out of date, and shows ${formatTime(overview.time)}.` : "";
    return show("connection", `${cause}${age}`.trim() || null);
  }
  show("connection");
  overview = answers[0];
  // A row that moved between the press and the release of a button would lose the click.
  if (isPointerDown) return;
  if (query !== recordsQuery || !isListPaused()) [records, recordsQuery] = [answers[1], query];
  draw();
}

function change(name, value) {
  view[name] = value;
  const set = IN_URL.filter((one) => view[one]).map((one) => [one, view[one]]);
  history.replaceState(null, "", set.length ? `?${new URLSearchParams(set)}` : location.pathname);
}

function toggle(set, key) {
  if (!set.delete(key)) set.add(key);
}

function findRequests() {
  change("search", $("search").value.trim());
  change("filter", $("filter").value);
  view.openRecords.clear();
  refresh();
}

$("content").onclick = ({ target }) => {
  const { sort, record, checks } = target.dataset;
  if (sort) change("sort", sort);
  else if (record) toggle(view.openRecords, record);
  else if (checks) toggle(view.openChecks, checks);
  else if (target === $("more-workers")) view.workerLimit *= 5;
  else return;
  draw();
};
$("resume").onclick = () => {
  view.openRecords.clear();
  getSelection().removeAllRanges();
  refresh();
};
$("search").oninput = () => {
  findRequests();
  $("requests").scrollIntoView();
};
$("filter").onchange = findRequests;
$("worker-filter").oninput = () => {
  change("workerFilter", $("worker-filter").value.trim());
  draw();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.replace(/[^!-~]/g, ""));
  refresh();
};
for (const type of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => (isPointerDown = type === "pointerdown"));
}
for (const type of ["selectionchange", "focusin"]) document.addEventListener(type, drawPause);

$("search").value = view.search;
$("worker-filter").value = view.workerFilter;
refresh();
