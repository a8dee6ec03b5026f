// The views that list things: pass rates, episodes and aborts.

async function tasksView({ run }) {
  const { cells, width, hidden } = await ask("grid", { run });
  const grid = (split, title) => {
    const own = cells.filter((cell) => cell.split === split);
    if (!own.length) return null;
    const steps = [...new Set(own.map((cell) => cell.step))].sort((a, b) => a - b);
    const kinds = Map.groupBy(own, (cell) => cell.kind);
    const square = (kind, step) => {
      const cell = kinds.get(kind).find((one) => one.step === step);
      if (!cell) return h("td");
      const rate = cell.solved / cell.graded;
      const target = link("episodes", { run, kind, split, from: step, to: step + width - 1 }, Math.round(rate * 100));
      return h("td.rate", { title: `${cell.solved} of ${cell.graded}`, style: { "--rate": `${4 + rate * 52}%` } }, target);
    };
    return h("section.card.scroll", null, h("h2", null, title), h("table.grid", null,
      h("tr", null, h("th", null, "step"), steps.map((step) => h("th", null, step))),
      [...kinds.keys()].map((kind) => h("tr", null, h("th", null, kind), steps.map((step) => square(kind, step))))));
  };
  const notes = [width > 1 && `A column holds ${width} steps.`, hidden > 0 && `The ${hidden} easiest tasks are left out.`];
  return () => cells.length
    ? [grid("train", "Solved in training, %"), grid("eval", "Solved in evaluation, %"), h("p.note", null, notes.filter(Boolean).join(" "))]
    : empty("No episode has been graded yet.");
}

function episodeFilters(query) {
  const field = (label, ...inputs) => h("label", null, h("span", null, label), h("div", null, inputs));
  const input = (name, props) => h("input", { name, value: query[name] || "", autocomplete: "off", ...props });
  const bound = (name, placeholder) => input(name, { type: "number", step: "any", placeholder });
  const choice = (name, ...options) =>
    h("select", { name }, ["", ...options].map((value) => h("option", { value, selected: value === query[name] }, value || "any")));
  const form = h("form.filters", null,
    field("Task", input("task", { type: "search", value: query.task || query.kind || "" })),
    field("Split", choice("split", "train", "eval")),
    field("Step", bound("from", "from"), bound("to", "to")),
    field("Outcome", choice("outcome", "ok", "policy_limit", "aborted")),
    field("Reward", bound("least", "from"), bound("most", "to")),
    field("Text", input("text", { type: "search", placeholder: "in a reply, a command or an output" })));
  let waiting;
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    clearTimeout(waiting);
    waiting = setTimeout(() => {
      history.replaceState(null, "", href("episodes", { run: query.run, ...Object.fromEntries(new FormData(form)) }));
      show({ keepControls: true });
    }, 200);
  };
  return form;
}

async function episodesView(query) {
  const { run } = query, page = +query.page || 0;
  const { total, rows, note } = await ask("episodes", query);
  const turn = (by, text) => link("episodes", { ...query, page: page + by }, text);
  return () => [
    h("p.note.pages", null, h("span.total", null, plural(total, "episode")), note, page > 0 && turn(-1, "Newer"), (page + 1) * PAGE < total && turn(1, "Older")),
    rows.length ? table([
      { name: "Episode", of: (row) => link("episode", { run, id: row.id }, row.id) },
      { name: "Task", of: (row) => (row.kind === row.task ? row.task : [row.kind, h("span.aside", null, row.task)]) },
      { name: "Step", numeric: true, of: (row) => row.step },
      { name: "Result", of: outcome },
      { name: "Ended by", of: (row) => h("span.reason", { title: row.reason }, row.reason) },
      { name: "Turns", numeric: true, of: (row) => row.turns },
      { name: "Tokens", numeric: true, of: (row) => row.tokens },
      { name: "", of: (row) => link("group", { run, id: row.grp }, "group") },
    ], rows) : empty("No episode matches."),
  ];
}

async function abortsView({ run }) {
  const causes = await ask("aborts", { run });
  return () => causes.length ? table([
    { name: "Episodes", numeric: true, of: (row) => row.count },
    { name: "Cause", of: (row) => h("span.wrap", null, row.cause) },
    { name: "Tasks", numeric: true, of: (row) => row.tasks },
    { name: "Steps", numeric: true, of: (row) => `${row.first}–${row.latest.step}` },
    { name: "Latest", of: (row) => link("episode", { run, id: row.latest.id }, row.latest.id) },
  ], causes) : empty("No episode has aborted.");
}
