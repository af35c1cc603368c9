// Draws the table of workers, which can be filtered and sorted. Those in trouble come first.

import { $, element, show, styled, tableParts } from "./dom.js";
import { counted, formatCount } from "./format.js";

const blocks = (worker) => worker.listeners.reduce((sum, one) => sum + one.blocks, 0);
const inFlight = (worker) => worker.requests_in_flight + worker.other_requests;
const worstRank = (worker) => worker.troubles[0]?.rank ?? (worker.cordoned ? 98 : 99);
const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = {
  state: (a, b) => worstRank(a) - worstRank(b),
  name: (a, b) => byName(a.url, b.url),
  blocks: (a, b) => blocks(b) - blocks(a),
  requests: (a, b) => inFlight(b) - inFlight(a),
  tokens: (a, b) => b.queued_tokens - a.queued_tokens,
};

function stateCell({ troubles, cordoned, transfer_problem }) {
  const lines = troubles.map(({ severity, label, reason }) =>
    element("p", {}, styled(severity === "error" ? "bad" : "warn", label), styled("dim", `: ${reason}`)));
  if (transfer_problem) lines.push(element("p", { class: "warn" }, transfer_problem));
  if (cordoned) lines.push(element("p", { class: "dim" }, "cordoned"));
  return lines.length ? lines : styled("good", "up, exact");
}

// Return a count of each verdict, which opens to show each check with its reason.
function checksCell({ url, isolation = [], integrity }, openChecks) {
  const checks = [...isolation, ...integrity];
  if (!checks.length) return null;
  const byVerdict = Object.entries(Object.groupBy(checks, (one) => one.verdict));
  const summary = byVerdict.map(([verdict, some]) => `${some.length} ${verdict}`).join(", ");
  const isOpen = openChecks.has(url);
  const lines = checks.map((one) => element("p", { class: "dim" }, `${one.entry}: ${one.verdict} (${one.reason})`));
  return [element("button", { "data-checks": url, "aria-expanded": isOpen }, summary), ...(isOpen ? lines : [])];
}

export function drawWorkers(workers, { workerFilter, sort, workerLimit, openChecks }) {
  const text = (one) => [one.url, one.engine, one.role, ...one.models, ...one.troubles.map(({ label }) => label)];
  const wanted = workerFilter.toLowerCase();
  const matching = workers.filter((one) => text(one).join(" ").toLowerCase().includes(wanted));
  const order = Object.hasOwn(ORDERS, sort) ? sort : "state";
  const shown = matching.sort(ORDERS[order]).slice(0, workerLimit);
  show("workers", tableParts([
    { title: "Worker", sortable: "name", cell: (one) => one.url },
    { title: "State", sortable: "state", cell: stateCell },
    { title: "Checks", minor: true, cell: (one) => checksCell(one, openChecks) },
    { title: "Engine", minor: true, cell: (one) => (one.models.length ? one.engine : null) },
    { title: "Role", minor: true, cell: (one) => one.role },
    { title: "Models", minor: true, cell: (one) => one.models.join(", ") },
    { title: "Blocks", number: true, minor: true, sortable: "blocks", cell: (one) => formatCount(blocks(one)) },
    { title: "In flight", number: true, sortable: "requests", cell: (one) => formatCount(inFlight(one)) },
    { title: "Queued tokens", number: true, minor: true, sortable: "tokens", cell: (one) => formatCount(one.queued_tokens) },
  ], shown, { key: (one) => one.url, sort: order, empty: workers.length ? "No worker matches." : "There are no workers." }));
  $("more-workers").hidden = shown.length === matching.length;
  show("more-workers", `Showing ${formatCount(shown.length)} of ${counted(matching.length, "worker")}. Show more`);
}
