// The Episodes view: a list to filter.

function filterInput({ key, test, choices }, value = "") {
  if (choices.length) return dropDown(key, [["", "any"], ...choices.map((choice) => [choice, choice])], value);
  const isNumber = test === "at_least" || test === "at_most";
  return h("input", { name: key, value, type: isNumber ? "number" : "search", step: "any", autocomplete: "off" });
}

function episodeFilters(query) {
  const shown = FILTERS.filter((filter) => !filter.only_from_links || query[filter.key]);
  return addressForm(query, shown.map((filter) => field(filter.label, filterInput(filter, query[filter.key]))));
}

async function episodesView(query) {
  const { run } = query;
  const { total, rows } = await fetchData("episodes", query);
  const columns = [
    { name: "Episode", render: (row) => episodeLink(run, row.id) },
    { name: "Result", render: resultBadge },
    { name: "Task", render: (row) => h("span.wrap", null, row.kind, row.kind !== row.task && aside(row.task)) },
    { name: "Step", numeric: true, render: (row) => row.step ?? NO_VALUE },
    { name: "Ending", render: (row) => h("span.reason", { title: row.ending }, row.ending) },
    { name: "Turns", numeric: true, render: (row) => row.turns },
    { name: "Tokens", numeric: true, render: (row) => row.tokens },
    { name: "", render: (row) => link("group", { run, id: row.grp }, "group") },
  ];
  return () => [
    h("p.note", null,
      h("span.total", null, formatCount(total, "episode")),
      pageLinks(query, total, PAGE_SIZE, ["Newer", "Older"]),
      reportOmissions.get(run)),
    rows.length ? h("div.card", null, table(columns, rows)) : emptyNote("No episode matches."),
  ];
}
