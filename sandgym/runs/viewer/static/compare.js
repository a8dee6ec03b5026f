// The Compare view: two evaluations, paired by task.

const listEvaluations = (runs) => runs.flatMap((run) => run.evaluations);
const formatPoints = (share) => formatSigned(share * 100, 1);
const formatInterval = ({ low, high }) => `${formatPoints(low)} to ${formatPoints(high)}`;

// Returns the evaluations that the address names. By default B is the run's latest, and A its first, or another run's.
function chooseEvaluations(query, runs) {
  const all = listEvaluations(runs);
  const named = (name) => all.find((evaluation) => evaluation.name === name);
  const b = named(query.b) ?? all.findLast((evaluation) => evaluation.run === query.run) ?? all.at(-1);
  const others = all.filter((evaluation) => evaluation !== b);
  const a = named(query.a) ?? others.find((evaluation) => evaluation.run === b.run) ?? others.at(-1);
  return { a, b };
}

function compareControls(query, runs) {
  const { a, b } = chooseEvaluations(query, runs);
  if (!a) return "";
  const describe = ({ run, step }) => (isMissing(step) ? run : `${run}, step ${step}`);
  const options = listEvaluations(runs).map((evaluation) => [evaluation.name, describe(evaluation)]);
  // So that a later evaluation does not change what is compared.
  history.replaceState(null, "", href("compare", { a: a.name, b: b.name, ...query }));
  return addressForm(query, field("A", dropDown("a", options, a.name)), field("B", dropDown("b", options, b.name)));
}

// Draws an interval on a scale from -100 to 100 points.
function intervalBar({ low, high }) {
  const style = { "--low": `${50 + low * 50}%`, "--high": `${50 + high * 50}%` };
  let tone = "plain";
  if (low > 0) tone = "good";
  if (high < 0) tone = "bad";
  return h("div.interval", { ariaHidden: true }, h(`span.${tone}`, { style }));
}

function differenceTable(comparison) {
  const kinds = Object.entries(comparison.kinds).map(([name, row]) => ({ ...row, name }));
  const columns = [
    { name: "Kind", render: (row) => h("span.wrap", null, row.name) },
    { name: "Tasks", numeric: true, render: (row) => row.tasks },
    { name: "A", numeric: true, render: (row) => formatPercent(row.a) },
    { name: "B", numeric: true, render: (row) => formatPercent(row.b) },
    { name: "B − A", numeric: true, render: (row) => formatPoints(row.difference) },
    { name: "95% interval", numeric: true, render: formatInterval },
    { name: "", render: intervalBar },
  ];
  // Where each task is a kind of its own, the lists of tasks that changed sides say more.
  const hasKinds = kinds.length > 1 && kinds.length < comparison.tasks;
  return table(columns, [{ ...comparison, name: "all" }, ...(hasKinds ? kinds : [])]);
}

function changedTasksCard(side, { total, tasks }, a, b) {
  const rateLink = ({ run, step }, task, rate) => {
    const filters = isMissing(step) ? {} : { split: "eval", from: step, to: step };
    return link("episodes", { run, task_id: task, ...filters }, formatPercent(rate));
  };
  const columns = [
    { name: "Task", render: (row) => h("span.wrap", null, row.task) },
    { name: "A", numeric: true, render: (row) => rateLink(a, row.task, row.a) },
    { name: "B", numeric: true, render: (row) => rateLink(b, row.task, row.b) },
  ];
  return card(`Tasks that only ${side} mostly solves: ${total}`,
    total > 0 && table(columns, tasks),
    total > tasks.length && h("p.note", null, `${total - tasks.length} more are in sandgym compare --json.`));
}

async function compareView(query, runs) {
  const { a, b } = chooseEvaluations(query, runs);
  const missing = [query.a, query.b].find((name) => name && !listEvaluations(runs).some((item) => item.name === name));
  if (missing) throw new Error(`There is no evaluation ${missing} here.`);
  if (!a || a === b) return () => emptyNote("A comparison needs two evaluations: of two runs, or of two steps of one.");
  const comparison = await fetchData("compare", { a: a.name, b: b.name });
  return () => [
    h("h1", null, comparison.verdict,
      aside(`${formatPoints(comparison.difference)} points, with a 95% interval of ${formatInterval(comparison)}`)),
    comparison.notes.length > 0 && h("ul.card.notes", null, comparison.notes.map((note) => h("li", null, note))),
    card("Success on the tasks that both graded", differenceTable(comparison)),
    h("div.pair", null, changedTasksCard("B", comparison.gained, a, b), changedTasksCard("A", comparison.lost, a, b)),
  ];
}
