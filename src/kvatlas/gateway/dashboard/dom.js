// Builds parts of the page, and updates the page in place so that selections and the focus stay.
// Names come from clients and workers, so this file makes only text nodes, and never parses HTML.

export const $ = (id) => document.getElementById(id);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

export const element = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
export const svgElement = (tag, attributes, ...children) =>
  build(document.createElementNS($("hits").namespaceURI, tag), attributes, children);
export const styled = (className, ...children) => element("span", { class: className }, ...children);

// Give the element with this id new children. Nodes that are the same as before are left alone.
export function show(id, ...children) {
  const next = build($(id).cloneNode(), {}, children);
  morphdom($(id), next, { childrenOnly: true, getNodeKey: (node) => node.dataset?.key });
}

// Return a table's head and body, with a row for each item.
// A column has a `title` and a function `cell`. It may be a `number`, be left out on a narrow screen
// if it is `minor`, and be `sortable`. `rows` may restyle an item's row, or add rows after it.
export function tableParts(columns, items, { empty = "", rows = (row) => [row], key, sort } = {}) {
  const classOf = (column) => [column.number && "number", column.minor && "minor"].filter(Boolean).join(" ");
  const heading = (column) => {
    const isSorted = sort != null && sort === column.sortable;
    const title = column.sortable ? element("button", { "data-sort": column.sortable }, column.title) : column.title;
    const order = column.number ? "descending" : "ascending";
    return element("th", { class: classOf(column), title: column.meaning, "aria-sort": isSorted ? order : null }, title);
  };
  const row = (item) => {
    const cells = columns.map((column) => element("td", { class: classOf(column) }, column.cell(item) ?? "–"));
    return element("tr", { "data-key": key?.(item) }, cells);
  };
  const body = items.length ? items.flatMap((item) => rows(row(item), item)) : [wideRow({ class: "dim" }, empty)];
  return [element("thead", {}, element("tr", {}, columns.map(heading))), element("tbody", {}, body)];
}

export const wideRow = (attributes, ...children) => element("tr", attributes, element("td", { colspan: 12 }, ...children));
