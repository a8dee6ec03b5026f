// Making elements, and the small parts that several views use.

const isMissing = (value) => value === null || value === undefined;

// Makes an element, as in h("p.note", { title }, "text"). Children that are missing or false are skipped.
// Strings become text nodes, never markup. Nothing else in the viewer makes elements.
function h(tag, props, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  const { style, ...rest } = props || {};
  Object.assign(element, rest);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(style || {})) element.style.setProperty(key, value);
  for (const child of children.flat(Infinity)) {
    if (!isMissing(child) && child !== false) element.append(child);
  }
  return element;
}

const emptyNote = (text) => h("p.empty", null, text);
const aside = (text) => h("span.aside", null, text);
const card = (title, ...content) => h("section.card", null, h("h2", null, title), content);
const fold = (summary, ...content) => h("details", null, h("summary", null, summary), content);
const field = (label, input) => h("label", null, h("span", null, label), input);

// Makes a drop-down list of `options`, each a pair of a value and its text.
function dropDown(name, options, current) {
  const option = ([value, text]) => h("option", { value, selected: value === current }, text);
  return h("select", { name }, options.map(option));
}

// Lists names and values, without those whose value is missing.
function factList(facts) {
  const known = Object.entries(facts).filter(([, value]) => !isMissing(value));
  return h("dl.facts", null, known.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));
}

// Each column has a `name`, a function `render` from a row to its cell's content, and may be `numeric`.
// In a narrow window each row becomes a block, and each cell shows its column's name.
function table(columns, rows) {
  const cell = (tag, column, content) => {
    const element = h(column.numeric ? `${tag}.numeric` : tag, null, content);
    element.dataset.column = column.name;
    return element;
  };
  const bodyRow = (row) => h("tr", null, columns.map((column) => cell("td", column, column.render(row))));
  return h("div.scroll", null, h("table.list", null,
    h("thead", null, h("tr", null, columns.map((column) => cell("th", column, column.name)))),
    h("tbody", null, rows.map(bodyRow))));
}

function resultBadge({ result, reward }) {
  if (result === "aborted") return h("span.badge.warn", null, "aborted");
  if (result === "failed") return h("span.badge", null, `reward ${formatNumber(reward)}`);
  return h("span.badge.good", null, reward === 1 ? "solved" : `solved, reward ${formatNumber(reward)}`);
}
