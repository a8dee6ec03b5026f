// What every view shares: making elements, links, and asking for data.

const REPORT = JSON.parse(document.getElementById("report").textContent);
const PAGE = 50;

// Strings become text nodes, never markup. Nothing else in the viewer makes elements.
function h(tag, props, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  const { style, ...rest } = props || {};
  Object.assign(element, rest);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(style || {})) element.style.setProperty(key, value);
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

function route() {
  const [view, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { view: view || "curves", ...Object.fromEntries(new URLSearchParams(query)) };
}

function href(view, query) {
  const given = Object.entries(query).filter(([key, value]) => key !== "view" && value !== "" && value !== undefined);
  return `#${view}?${new URLSearchParams(given)}`;
}

const link = (view, query, ...children) => h("a", { href: href(view, query) }, children);
const empty = (text) => h("p.empty", null, text);
const plural = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;

function number(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  return size && size < 0.001 ? value.toExponential(1) : String(+value.toPrecision(size >= 1000 ? 6 : 3));
}

const signed = (value) => (value > 0 ? "+" : "") + number(+value.toFixed(3));

function outcome(episode) {
  const tone = episode.outcome === "aborted" ? "warn" : episode.solved ? "good" : "plain";
  const text = episode.outcome === "aborted" ? "aborted" : `reward ${number(episode.reward)}`;
  return h(`span.badge.${tone}`, null, text);
}

function table(columns, rows) {
  const cell = (tag, column, content) => h(tag + (column.numeric ? ".numeric" : ""), null, content);
  return h("div.card.scroll", null, h("table.list", null,
    h("thead", null, h("tr", null, columns.map((column) => cell("th", column, column.name)))),
    h("tbody", null, rows.map((row) => h("tr", null, columns.map((column) => cell("td", column, column.of(row))))))));
}

async function ask(what, query = {}) {
  if (REPORT) return fromReport(what, query);
  const response = await fetch(`/api/${what}?${new URLSearchParams(query)}`);
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

function fromReport(what, query) {
  if (what === "runs") return Object.fromEntries(Object.keys(REPORT).map((name) => [name, ""]));
  const run = REPORT[query.run];
  if (what === "episodes") {
    const all = Object.values(run.episode).sort((a, b) => b.step - a.step);
    const rows = all.filter((episode) => matches(episode, query)), first = PAGE * (+query.page || 0);
    const note = all.length < run.total ? `This report holds ${all.length} of the run's ${plural(run.total, "episode")}.` : "";
    return { total: rows.length, rows: rows.slice(first, first + PAGE), note };
  }
  if (query.id === undefined || !["episode", "group"].includes(what)) return run[what];
  if (!Object.hasOwn(run[what], query.id)) throw new Error(`This report does not hold that ${what}.`);
  return run[what][query.id];
}

// The index's filters, for a report.
function matches(episode, query) {
  const tests = {
    task: (text) => episode.task.toLowerCase().includes(text.toLowerCase()) || episode.kind === text,
    kind: (text) => episode.kind === text,
    split: (text) => episode.split === text,
    outcome: (text) => episode.outcome === text,
    from: (text) => episode.step >= +text,
    to: (text) => episode.step <= +text,
    least: (text) => episode.reward !== null && episode.reward >= +text,
    most: (text) => episode.reward !== null && episode.reward <= +text,
    text: (text) => episode.text.includes(text.toLowerCase()),
  };
  return Object.entries(tests).every(([key, test]) => !query[key] || test(query[key]));
}
