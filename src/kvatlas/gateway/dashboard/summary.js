// Draws the notices at the top of the page, and the sums by cause, divergence and tenant.

import { $, element, show, styled, tableParts } from "./dom.js";
import { counted, formatCount, formatShare, inWords, shellQuoted } from "./format.js";

const MOST_TENANTS = 20;

// The gateway's sentences put commands between backticks.
const withCode = (text) => text.split("`").map((piece, n) => (n % 2 ? element("code", {}, piece) : piece));

export function drawSummary({ workers, policy, replicas, total }) {
  const troubled = workers.filter((one) => one.troubles.length).length;
  const up = `${formatCount(workers.filter((one) => one.up).length)} of ${counted(workers.length, "worker")} up`;
  show("summary", [
    troubled ? `${up}, ${formatCount(troubled)} in trouble` : up,
    `policy ${policy}`,
    ...(replicas > 1 ? [`one of ${replicas} replicas`] : []),
    `${counted(total.requests ?? 0, "request")} in the last 15 minutes`,
  ].join(" · "));
}

export function drawNotices({ notices }) {
  const item = ({ severity, title, details, remedy }) =>
    element("li", { class: severity },
      element("strong", {}, `${title}.`),
      details.map((detail) => element("p", { class: "dim" }, detail)),
      remedy ? element("p", {}, withCode(remedy)) : null);
  const allWell = element("li", { class: "well" }, element("strong", {}, "Nothing is known to be wrong."));
  show("notices", notices.length ? notices.map(item) : allWell);
}

// Before any traffic, show where the gateway listens and a request to copy.
export function drawFirstSteps({ total, public_url, needs_key, workers }) {
  const isUnused = !total.requests && public_url != null;
  $("first-steps").hidden = !isUnused;
  $("figures").hidden = isUnused;
  if (!isUnused) return;
  const url = new URL(public_url);
  if (["0.0.0.0", "[::]"].includes(url.hostname)) url.hostname = location.hostname;
  const model = workers.flatMap((one) => one.models)[0] ?? "MODEL";
  const body = JSON.stringify({ model, prompt: "Hello", max_tokens: 8 });
  show("public-url", `${url.origin}/v1`);
  show("example", [
    `curl ${shellQuoted(`${url.origin}/v1/completions`)}`,
    ...(needs_key ? ['-H "authorization: Bearer $KEY"'] : []),
    "-H 'content-type: application/json'",
    `-d ${shellQuoted(body)}`,
  ].join(" \\\n  "));
}

export function drawCauses(causes) {
  const max = Math.max(1, ...causes.map((one) => one.tokens));
  const name = (one) => element("span", { title: one.meaning, class: one.requests || one.tokens ? "" : "dim" }, inWords(one.cause));
  show("causes", tableParts([
    { title: "Cause", cell: name },
    { title: "", cell: (one) => element("progress", { max, value: one.tokens, "aria-hidden": true }) },
    { title: "Tokens", number: true, cell: (one) => formatCount(one.tokens) },
    { title: "Requests", number: true, cell: (one) => formatCount(one.requests) },
  ], causes));
}

export function drawDivergences(divergences) {
  $("diverging").hidden = !divergences.length;
  const change = (one) => [
    element("a", { href: `?${new URLSearchParams({ search: one.request_id })}#requests` }, inWords(one.divergence)),
    one.diverged_at ? ` at ${one.diverged_at}` : null,
    element("p", { class: "dim" }, one.remedy),
  ];
  show("divergences", tableParts([
    { title: "Tenant and model", cell: (one) => [one.tenant, one.model].filter(Boolean).join(", ") },
    { title: "Change, with its latest example", cell: change },
    { title: "Requests", number: true, minor: true, cell: (one) => formatCount(one.requests) },
    { title: "Tokens lost", number: true, cell: (one) => formatCount(one.tokens) },
  ], divergences, { key: (one) => JSON.stringify([one.tenant, one.model, one.divergence]) }));
}

export function drawTenants(tenants) {
  $("tenancy").hidden = !tenants.length;
  const busiest = tenants.toSorted((a, b) => b.requests + b.in_flight - a.requests - a.in_flight);
  show("tenant-count", tenants.length > MOST_TENANTS ? `The busiest ${MOST_TENANTS} of ${formatCount(tenants.length)}` : "");
  show("tenants", tableParts([
    { title: "Tenant", cell: (one) => one.name },
    { title: "Finished", number: true, cell: (one) => formatCount(one.requests) },
    { title: "Failed", number: true, cell: (one) => styled(one.failures ? "bad" : "", formatCount(one.failures ?? 0)) },
    { title: "In flight", number: true, cell: (one) => formatCount(one.in_flight) },
    { title: "Prompt tokens", number: true, minor: true, cell: (one) => formatCount(one.prompt_tokens ?? 0) },
    { title: "Hit rate", number: true, cell: (one) => formatShare(one.cached_tokens, one.prompt_tokens) },
  ], busiest.slice(0, MOST_TENANTS), { key: (one) => one.name }));
}
