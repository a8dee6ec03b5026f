// Getting a view's data from the server, or in a standalone report, from the page itself.

// FILTERS are those of analysis/filters.py. REPORT is what report.py collects, and null when a server answers.
const SETTINGS = JSON.parse(document.getElementById("settings").text);
const { filters: FILTERS, trends: TRENDS, pageSize: PAGE_SIZE, report: REPORT } = SETTINGS;

const FILTER_TESTS = {
  contains: (value, text) => value.includes(text.toLowerCase()),
  equals: (value, text) => value === text,
  at_least: (value, text) => value >= Number(text),
  at_most: (value, text) => value <= Number(text),
};

const requestKey = (endpoint, query) => JSON.stringify([endpoint, Object.entries(query).sort()]);
const reportAnswers = new Map(
  REPORT?.answers.map(([endpoint, query, answer]) => [requestKey(endpoint, query), answer]));
const reportRows = new Map(REPORT?.rows);
const reportOmissions = new Map(REPORT?.omissions);

async function fetchData(endpoint, query = {}) {
  if (REPORT) return endpoint === "episodes" ? searchReport(query) : readFromReport(endpoint, query);
  const response = await fetch(`/api/${endpoint}?${new URLSearchParams(query)}`);
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

function readFromReport(endpoint, query) {
  const answer = reportAnswers.get(requestKey(endpoint, query));
  if (answer) return answer;
  if (endpoint === "compare") throw new Error("No task was graded in both.");
  throw new Error(`This report does not hold that ${endpoint}.`);
}

function searchReport(query) {
  const active = FILTERS.filter(({ key }) => query[key]);
  const passes = (row, { key, column, test }) => !isMissing(row[column]) && FILTER_TESTS[test](row[column], query[key]);
  const rows = reportRows.get(query.run).filter((row) => active.every((filter) => passes(row, filter)));
  rows.sort((a, b) => b.start - a.start);
  return { total: rows.length, rows: takePage(rows, query, PAGE_SIZE) };
}
