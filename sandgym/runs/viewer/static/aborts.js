// The Aborts view: why episodes got no reward.

async function abortsView({ run }) {
  const causes = await fetchData("aborts", { run });
  const formatSteps = (row) => [...new Set([row.first_step, row.last_step])].map(formatNumber).join(" to ");
  const columns = [
    { name: "Episodes", numeric: true, render: (row) => row.count },
    { name: "Cause, as in the latest", render: (row) => h("span.wrap", null, row.latest_reason) },
    { name: "Tasks", numeric: true, render: (row) => row.tasks },
    { name: "Steps", numeric: true, render: formatSteps },
    { name: "Latest", render: (row) => episodeLink(run, row.examples[0]) },
  ];
  return () => (causes.length ? h("div.card", null, table(columns, causes)) : emptyNote("No episode has aborted."));
}
