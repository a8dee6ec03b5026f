// The view of one episode: what came of it, and then its transcript or its tokens.

const listCard = (title, items) =>
  items.length > 0 && card(title, h("ul.lines", null, items.map((item) => h("li", null, h("code", null, item)))));

function rewardsCard({ reward, reward_parts: parts }) {
  if (!parts.length) return null;
  const row = ({ name, score, reason }) =>
    h("tr", null, h("th", { scope: "row" }, name), h("td.numeric", null, formatNumber(score)), h("td", null, reason));
  return card("Rewards", h("table.rewards", null, [...parts, { name: "total", score: reward }].map(row)));
}

function diffLine(line) {
  let tag = "span";
  if (line.startsWith("+")) tag = "span.added";
  if (line.startsWith("-")) tag = "span.removed";
  if (/^(@@|diff |index |\[|\\)/.test(line)) tag = "span.hunk";
  if (/^(---|\+\+\+) ("?[ab]\/|\/dev\/null)/.test(line)) tag = "span.file";
  return h(tag, null, `${line}\n`);
}

function diffCard(diff) {
  if (isMissing(diff)) return null;
  if (!diff) return card("Changes", h("p.note", null, "None in the working directory."));
  return card("Changes", h("pre.diff", null, diff.trimEnd().split("\n").map(diffLine)));
}

function timeCard(timings) {
  const phases = Object.entries(EPISODE_PHASES)
    .map(([key, label], index) => ({ label, seconds: timings[key], colour: `var(--series-${index})` }))
    .filter(({ seconds }) => seconds > 0);
  if (!phases.length) return null;
  const total = phases.reduce((sum, { seconds }) => sum + seconds, 0);
  const bar = ({ seconds, colour }) => h("span", { style: { "flex-grow": seconds / total, background: colour } });
  const key = ({ label, seconds, colour }) =>
    h("span", null, h("i.swatch", { style: { background: colour } }), `${label} ${formatNumber(seconds)} s`);
  return card(`Time: ${formatNumber(timings.total ?? total)} s`,
    h("div.time", { ariaHidden: true }, phases.map(bar)),
    h("p.note", null, phases.map(key)));
}

// The cards that say what came of an episode. Each is left out if it has nothing to say.
const reviewCards = (episode) => [
  rewardsCard(episode),
  listCard("Tampering", episode.tampering),
  listCard("Failing tests", episode.failing_tests),
  listCard("Refused by the allowlist", episode.refused_hosts),
  diffCard(episode.diff),
  timeCard(episode.timings),
];

async function episodeView({ run, id, as: shownAs }) {
  const episode = await fetchData("episode", { run, id });
  const { task, step, turns, tokens, ending, training, grp } = episode;
  const showsTokens = shownAs === "tokens";
  const pairLink = link("pair", { run, id: grp, left: id }, "side by side");
  const group = [link("group", { run, id: grp }, grp), " · ", pairLink];
  return () => h("div.narrow", null,
    h("h1", null, episode.id, resultBadge(episode)),
    factList({ task, step, ending, turns, tokens, trained: training, group }),
    h("nav.tabs", null,
      tabLink("Transcript", href("episode", { run, id }), !showsTokens),
      tabLink("Tokens", href("episode", { run, id, as: "tokens" }), showsTokens)),
    showsTokens ? tokenBlocks(episode) : [reviewCards(episode), transcript(episode.entries)]);
}
