// Metrics by step, with the runs overlaid.

const CURVES = [
  { key: "reward_mean", title: "Mean reward" },
  { key: "eval_success", title: "Held-out success", share: true },
  { key: "entropy", title: "Entropy" },
  { key: "kl", title: "KL from the first model" },
  { key: "logprob_gap", title: "Log-prob gap, sampler to trainer" },
  { key: "prob_gap", title: "Probability gap, sampler to trainer" },
  { key: "staleness_max", title: "Staleness, in versions" },
  { key: "grad_norm", title: "Gradient norm" },
  { key: "value_loss", title: "Value loss" },
];
const EPISODE_TIME = { quota: "quota wait", sandbox: "sandbox", sampling: "sampling", agent: "commands", grading: "grading", coplayers: "co-players" };
const STEP_TIME = { rollout_seconds: "rollouts", update_seconds: "update", sync_seconds: "sync" };

const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const colour = (index) => cssValue(`--series-${index % 6}`);
let plots = [];

function forgetPlots() {
  for (const { plot, observer } of plots) {
    observer.disconnect();
    plot.destroy();
  }
  plots = [];
}

// Each of `series` has a label, a colour's number, and `lines` in which `key` may be.
function chart(title, series, share) {
  const shown = series.map((one) => ({ ...one, lines: one.lines.filter((line) => line[one.key] !== undefined) }))
    .filter((one) => one.lines.length);
  if (!shown.length) return null;
  const data = uPlot.join(shown.map(({ lines, key }) => [lines.map((line) => line.step), lines.map((line) => line[key])]));
  const format = (value) => (share && value !== null && value !== undefined ? `${Math.round(value * 100)}%` : number(value));
  const axis = { stroke: cssValue("--muted"), font: `11px ${cssValue("--sans")}`, ticks: { show: false } };
  const holder = h("div.plot");
  const plot = new uPlot({
    width: 300,
    height: 190,
    cursor: { sync: { key: "step" }, y: false },
    scales: {
      x: { time: false, range: (_, low, high) => [low, Math.max(high, low + 1)] },
      y: { range: (_, low, high) => (share ? [0, 1] : [Math.min(0, low), high > 0 ? high * 1.08 : 1]) },
    },
    axes: [
      { ...axis, size: 26, grid: { show: false }, incrs: [0, 1, 2, 3, 4, 5].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) },
      { ...axis, size: 50, grid: { stroke: cssValue("--line"), width: 1 }, values: (_, ticks) => ticks.map(format) },
    ],
    series: [{ label: "step", value: (_, step) => step ?? data[0].at(-1) }, ...shown.map(({ label, tone, lines, key }) => ({
      label,
      stroke: colour(tone),
      width: 2,
      spanGaps: true,
      points: { show: lines.length < 12, size: 6, fill: colour(tone) },
      value: (_, value, __, index) => format(index === null ? lines.at(-1)[key] : value),
    }))],
  }, data, holder);
  const observer = new ResizeObserver(() => holder.clientWidth && plot.setSize({ width: holder.clientWidth, height: 190 }));
  observer.observe(holder);
  plots.push({ plot, observer });
  return h("section.card.chart", null, h("h2", null, title), holder);
}

async function curvesView({ run }, names) {
  const runs = await Promise.all(names.map((name) => ask("curves", { run: name })));
  const { metrics, times, about } = runs[names.indexOf(run)];
  const parts = (labels, lines) => Object.entries(labels).map(([key, label], tone) => ({ label, tone, key, lines }));
  const evaluated = metrics.filter((line) => "eval_success" in line).map((line) => `${Math.round(line.eval_success * 100)}%`);
  const facts = {
    model: about.model,
    algorithm: about.made_by === "train" ? about.algorithm : null,
    steps: about.made_by === "train" ? metrics.at(-1)?.step : null,
    "held-out success": evaluated.length > 1 ? `${evaluated[0]} → ${evaluated.at(-1)}` : evaluated[0],
  };
  return () => {
    const charts = CURVES.map(({ key, title, share }) =>
      chart(title, runs.map((one, tone) => ({ label: names[tone], tone, key, lines: one.metrics })), share));
    charts.push(chart(`Seconds in an episode, ${run}`, parts(EPISODE_TIME, times)));
    charts.push(chart(`Seconds in a step, ${run}`, parts(STEP_TIME, metrics)));
    return [factList(facts), charts.some(Boolean) ? h("div.charts", null, charts) : empty("No step has ended yet.")];
  };
}

function factList(facts) {
  const known = Object.entries(facts).filter(([, value]) => value !== null && value !== undefined);
  return h("dl.facts", null, known.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));
}
