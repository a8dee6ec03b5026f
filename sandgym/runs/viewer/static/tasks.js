// The Tasks view: pass rates by step, for each kind of task or each task.

const TASK_ROWS_PER_PAGE = 100;
const SPLIT_TITLES = { train: "Solved in training, %", eval: "Solved in evaluation, %" };
const TREND_BADGES = { learned: "span.badge.good", forgotten: "span.badge.bad", "never solved": "span.badge.warn" };

const groupingOf = (query) => (query.by === "task" ? "task" : "kind");

function taskControls(query) {
  return addressForm(query,
    field("A row for each", dropDown("by", [["kind", "kind of task"], ["task", "task"]], groupingOf(query))),
    field("Trend", dropDown("trend", [["", "any"], ...TRENDS.map((trend) => [trend, trend])], query.trend)),
    field("Name", h("input", { name: "name", type: "search", value: query.name || "", autocomplete: "off" })));
}

// Draws one task's row, with a square for each of `steps` at which it was graded.
function passRateRow(query, { split, width }, steps, { name, trend, cells }) {
  const filters = { run: query.run, split, [groupingOf(query) === "task" ? "task_id" : "kind"]: name };
  const cellByStep = new Map(cells.map((cell) => [cell[0], cell]));
  const square = (step) => {
    if (!cellByStep.has(step)) return h("td");
    const [, solved, graded] = cellByStep.get(step);
    const target = href("episodes", { ...filters, from: step, to: step + width - 1 });
    // The keyboard reaches a row by its name, as there can be thousands of squares.
    return h("td.rate", { title: `${solved} of ${graded}`, style: { "--rate": `${4 + (solved / graded) * 52}%` } },
      h("a", { href: target, tabIndex: -1 }, Math.round((solved / graded) * 100)));
  };
  return h("tr", null,
    h("th", { scope: "row" }, link("episodes", filters, name)),
    h("td.trend", null, h(TREND_BADGES[trend] ?? "span.badge", null, trend)),
    steps.map(square));
}

function passRateGrid(query, grid) {
  const { split, width, counts, rows } = grid;
  const nameText = (query.name || "").toLowerCase();
  const matching = rows
    .filter((row) => !query.trend || row.trend === query.trend)
    .filter((row) => row.name.toLowerCase().includes(nameText));
  const shown = takePage(matching, query, TASK_ROWS_PER_PAGE);
  const steps = [...new Set(shown.flatMap((row) => row.cells.map(([step]) => step)))].sort((a, b) => a - b);
  const leftOut = Object.values(counts).reduce((sum, count) => sum + count) - rows.length;
  const notes = [
    ...TRENDS.filter((trend) => counts[trend]).map((trend) => `${counts[trend].toLocaleString("en")} ${trend}`),
    width > 1 && `A column holds ${width} steps.`,
    leftOut > 0 && `${formatCount(leftOut, "task")} of the commonest trends are not listed.`,
  ];
  return card(SPLIT_TITLES[split] ?? split,
    h("p.note", null,
      notes.filter(Boolean).map((text) => h("span", null, text)),
      pageLinks(query, matching.length, TASK_ROWS_PER_PAGE, ["Previous", "Next"])),
    shown.length > 0 && h("div.scroll", { tabIndex: 0 }, h("table.grid", null,
      h("tr", null, h("th", null, "step"), h("th"), steps.map((step) => h("th", { scope: "col" }, step))),
      shown.map((row) => passRateRow(query, grid, steps, row)))));
}

async function tasksView(query) {
  const grids = await fetchData("tasks", { run: query.run, by: groupingOf(query) });
  if (!grids.length) return () => emptyNote("No episode has been graded yet.");
  return () => grids.map((grid) => passRateGrid(query, grid));
}
