// The Curves view: metrics by step, with the runs overlaid.

const CURVES = [
  { key: "reward_mean", title: "Mean reward" },
  { key: "success", title: "Success", asPercent: true },
  { key: "eval_success", title: "Held-out success", asPercent: true, split: "eval" },
  { key: "entropy", title: "Entropy" },
  { key: "kl", title: "KL from the first model" },
  { key: "teacher_kl", title: "KL to the teacher" },
  { key: "dpo_margin", title: "DPO margin" },
  { key: "logprob_gap", title: "Log-prob gap, sampler to trainer" },
  { key: "prob_gap", title: "Probability gap, sampler to trainer" },
  { key: "staleness_max", title: "Staleness, in versions" },
  { key: "grad_norm", title: "Gradient norm" },
  { key: "value_loss", title: "Value loss" },
];
const EPISODE_PHASES = {
  quota: "quota wait",
  sandbox: "sandbox",
  sampling: "sampling",
  agent: "commands",
  grading: "grading",
  coplayers: "co-players",
};
const STEP_PHASES = { rollout_seconds: "rollouts", update_seconds: "update", sync_seconds: "sync" };
const NAMED_REWARD = "named_rewards.";

function runFacts({ metrics, model, algorithm, is_training_run: isTrainingRun }) {
  const rates = metrics.filter((line) => "eval_success" in line).map((line) => formatPercent(line.eval_success));
  return factList({
    model: model || null,
    algorithm: isTrainingRun ? algorithm : null,
    steps: isTrainingRun ? metrics.at(-1)?.step : null,
    "held-out success": rates.length > 1 ? `${rates[0]} → ${rates.at(-1)}` : rates[0],
  });
}

// Returns a label for each key of `metrics` that is a named reward's mean.
function namedRewardLabels(metrics) {
  const keys = new Set(metrics.flatMap(Object.keys).filter((key) => key.startsWith(NAMED_REWARD)));
  return Object.fromEntries([...keys].map((key) => [key, key.slice(NAMED_REWARD.length)]));
}

async function curvesView({ run }, runs) {
  const names = runs.filter((item) => item.is_open).map((item) => item.name);
  const curves = await Promise.all(names.map((name) => fetchData("curves", { run: name })));
  const current = curves[names.indexOf(run)];
  const allSteps = curves.flatMap(({ metrics }) => metrics.map((line) => line.step));
  const steps = [...new Set(allSteps)].sort((a, b) => a - b);

  const linkTo = (split) => (step) =>
    href("episodes", { run, split: current.is_training_run ? split : null, from: step, to: step });
  const chartOfRuns = ({ key, title, asPercent, split = "train" }) => {
    const series = names.map((label, index) => ({ label, colourIndex: index, key, lines: curves[index].metrics }));
    return chart({ title, series, steps, asPercent, linkToStep: linkTo(split) });
  };
  const chartOfParts = (title, labels, lines) => {
    const series = Object.entries(labels).map(([key, label], index) => ({ label, colourIndex: index, key, lines }));
    return chart({ title: `${title}, ${run}`, series, steps, linkToStep: linkTo("train") });
  };
  return () => {
    if (!steps.length) return [runFacts(current), emptyNote("No step has ended yet.")];
    return [
      runFacts(current),
      h("div.charts", null,
        CURVES.map(chartOfRuns),
        chartOfParts("Named rewards", namedRewardLabels(current.metrics), current.metrics),
        chartOfParts("Seconds in an episode", EPISODE_PHASES, current.times),
        chartOfParts("Seconds in a step", STEP_PHASES, current.metrics)),
      h("p.note", null,
        `For a step's episodes in ${run}, click it, or use the arrow keys and Enter. Drag to zoom in.`,
        h("button", { onclick: zoomOut }, "Zoom out")),
    ];
  };
}
