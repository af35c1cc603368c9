// Draws the list of recent requests, and the details of those that are open.

import { element, show, styled, tableParts, wideRow } from "./dom.js";
import { counted, formatCount, formatDuration, formatTime, inWords } from "./format.js";

const LONGEST_ID = 16;
const COLUMN_MEANINGS =
  "Cached is the predicted hit. Credited also counts slower tiers and prompts in flight. In flight and queued " +
  "tokens were the worker's load. The cost weighs the tokens to compute against that load, and the lowest wins.";

const keyOf = (record) => `${record.time} ${record.request_id}`;
const shortId = (id) => (id.length > LONGEST_ID ? `${id.slice(0, LONGEST_ID - 4)}…` : id);
const marking = (isChosen) => (row, item) => {
  row.className = isChosen(item) ? "chosen" : "";
  return [row];
};

// Return sentences about the legs of a request whose blocks came from another worker.
function legNotes({ worker, prefill_worker, prefill_seconds, pulled_from, transferred_tokens }) {
  const moved = counted(transferred_tokens, "token");
  if (pulled_from) return [`${worker} pulled ${moved} from ${pulled_from}.`];
  if (!prefill_worker) return [];
  return [`Prefill on ${prefill_worker}, until ${formatDuration(prefill_seconds)}. Decode on ${worker}, which fetched ${moved}.`];
}

function scoreTable({ scores, prefill_worker, worker }) {
  if (!scores.length) return [];
  const cost = (one) => one.cost?.toLocaleString("en", { maximumFractionDigits: 1 }) ?? "busy";
  const cheapestFirst = scores.toSorted((a, b) => (a.cost ?? Number.MAX_VALUE) - (b.cost ?? Number.MAX_VALUE));
  const table = element("table", {}, tableParts([
    { title: "Worker", cell: (one) => one.worker },
    { title: "View", minor: true, cell: (one) => one.view },
    { title: "Cached", number: true, cell: (one) => formatCount(one.cached_tokens) },
    { title: "Credited", number: true, minor: true, cell: (one) => formatCount(one.likely_tokens) },
    { title: "In flight", number: true, cell: (one) => formatCount(one.requests) },
    { title: "Queued tokens", number: true, minor: true, cell: (one) => formatCount(one.queued_tokens) },
    { title: "Cost", number: true, cell: cost },
  ], cheapestFirst, { rows: marking((one) => one.worker === (prefill_worker ?? worker)) }));
  return [table, element("p", { class: "dim" }, COLUMN_MEANINGS)];
}

// Return the table of the ways that were weighed for a request, in a fleet that has transfers.
function estimateTable({ estimates, prefill_worker, pulled_from }) {
  if (!estimates.length) return null;
  const taken = prefill_worker ? "prefill" : pulled_from ? "pull" : null;
  return element("table", {}, tableParts([
    { title: "Way", cell: (one) => ({ prefill: "remote prefill", pull: "pull" })[one.transfer] ?? "compute locally" },
    { title: "Worker", cell: (one) => one.worker },
    { title: "Blocks from", minor: true, cell: (one) => one.source },
    { title: "Delay", number: true, minor: true, cell: (one) => formatDuration(one.seconds) },
    { title: "Cost", number: true, cell: (one) => formatCount(Math.round(one.cost)) },
  ], estimates, { rows: marking((one) => one.transfer === taken) }));
}

function detailsRow(record, causes) {
  const meaning = (cause) => causes.find((one) => one.cause === cause).meaning;
  const notes = [
    `${record.request_id}: ${[record.route, record.model ?? "not routed", record.tenant].filter(Boolean).join(", ")}`,
    ...record.failed_attempts.map((one) => `Tried ${one.worker}: ${one.outcome}`),
    ...legNotes(record),
    ...Object.entries(record.missed_tokens).map(([cause, n]) => `${counted(n, "token")}: ${meaning(cause)}`),
    ...(record.cause && !(record.cause in record.missed_tokens) ? [meaning(record.cause)] : []),
    ...record.notes,
  ];
  const attributes = { class: "details", "data-key": `details ${keyOf(record)}` };
  return wideRow(attributes, notes.map((note) => element("p", {}, note)), scoreTable(record), estimateTable(record));
}

function workerCell({ worker, prefill_worker, pulled_from }) {
  if (!prefill_worker && !pulled_from) return worker;
  return [worker, styled("dim", prefill_worker ? `, prefilled on ${prefill_worker}` : `, pulled from ${pulled_from}`)];
}

function outcomeCell({ status, failure, cause, cached_tokens, divergence }) {
  if (failure === "client_left") return styled("dim", "the client left");
  if (failure) return styled("bad", `${status} ${inWords(failure)}`);
  if (divergence) return styled("warn", inWords(divergence));
  if (cause) return inWords(cause);
  // A request without a cause or a count, such as one to /tokenize, has not used the cache.
  return cached_tokens === null ? styled("dim", "served") : styled("good", "full hit");
}

function whyNone({ records_kept }, { search, filter }) {
  if (!search && !filter) return "No request has finished yet.";
  const none = `None of the last ${formatCount(records_kept)} requests that this replica has finished matches.`;
  if (!search) return none;
  return `${none} A request in flight is listed once it ends. One that was refused for its API key or its path has no record.`;
}

export function drawRequests(records, overview, view) {
  const isOpen = (record) => view.openRecords.has(keyOf(record));
  const opener = (one) =>
    element("button", { "data-record": keyOf(one), "aria-expanded": isOpen(one), title: one.request_id }, shortId(one.request_id));
  const tokens = (title, field, meaning, minor) => ({ title, meaning, minor, number: true, cell: (one) => formatCount(one[field]) });
  show("decisions", tableParts([
    { title: "Time", minor: true, cell: (one) => formatTime(one.time) },
    { title: "Request", cell: opener },
    ...(overview.needs_key ? [{ title: "Tenant", minor: true, cell: (one) => one.tenant }] : []),
    { title: "Worker", minor: true, cell: workerCell },
    tokens("Prompt", "prompt_tokens", "The prompt's tokens", false),
    tokens("Best", "best_tokens", "The longest hit that any worker had", true),
    tokens("Predicted", "predicted_tokens", "The hit that was predicted on the chosen worker", true),
    tokens("Cached", "cached_tokens", "The hit that the engine reported", false),
    { title: "First token", number: true, minor: true, cell: (one) => formatDuration(one.first_token_seconds) },
    { title: "Total", number: true, minor: true, cell: (one) => formatDuration(one.seconds) },
    { title: "Outcome", cell: outcomeCell },
  ], records, {
    key: keyOf,
    empty: whyNone(overview, view),
    rows: (row, one) => (isOpen(one) ? [row, detailsRow(one, overview.causes)] : [row]),
  }));
}
