// One episode, as a transcript or as tokens, and a group of them.

const KINDS = { task: "Task", reply: "Model", action: "Action", observation: "Output", grader: "Grader" };
const PROMPT_SHOWN = 40;

function transcript(entries) {
  return h("div.transcript", null, entries.map(({ kind, text, label }) => {
    if (kind === "attempt") return h("div.attempt", null, text);
    if (kind === "prompt") return h("details.entry", null, h("summary", null, "System prompt and examples"), h("pre", null, text));
    return h(`div.entry.${kind}`, null,
      h("div.who", null, KINDS[kind], h("span.aside", null, label)),
      text.trim() ? h("pre", null, text.trimEnd()) : kind === "observation" && h("pre.aside", null, "no output"));
  }));
}

function tokens(segments) {
  if (!segments.some((segment) => segment.ids.length)) return empty("This episode has no tokens.");
  const readout = h("p.readout", null, "Point at a token for its position, id, log-prob and version.");
  const rows = [], ends = [];
  segments.forEach((segment, index) => {
    const start = segment.parent === null ? 0 : ends[segment.parent];
    ends.push(start + segment.ids.length);
    if (!index || segment.parent !== index - 1) {
      rows.push(h("pre.card.tokens", null, start ? h("span.aside", null, `continues after token ${start - 1}\n`) : null));
    }
    // A long prompt would push what was sampled off the screen.
    const folded = segment.parent === null && segment.ids.length > 2 * PROMPT_SHOWN ? segment.ids.length - PROMPT_SHOWN : 0;
    const fold = h("details", null, h("summary", null, `the first ${folded} tokens`));
    if (folded) rows.at(-1).append(fold);
    segment.pieces.forEach((piece, at) => {
      const logprob = segment.logprobs?.[at];
      const facts = logprob === undefined ? "no loss" : `loss · log-prob ${number(logprob)} · version ${segment.versions[at]}`;
      const title = `position ${start + at} · id ${segment.ids[at]} · ${facts}`;
      const style = logprob === undefined ? {} : { "--surprise": `${Math.min(70, -logprob * 18)}%` };
      const onmouseenter = () => readout.replaceChildren(title);
      (at < folded ? fold : rows.at(-1)).append(h(logprob === undefined ? "span" : "span.sampled", { title, style, onmouseenter }, piece.replaceAll("\n", "↵\n") || "·"));
    });
  });
  const swatch = (surprise, text) => h("span.sampled", { style: { "--surprise": surprise } }, text);
  return [h("p.note.key", null, h("span", null, "no loss"), swatch("0%", "carries loss, likely"), swatch("60%", "carries loss, unlikely")), readout, rows];
}

async function episodeView({ run, id, as }) {
  const episode = await ask("episode", { run, id });
  const tab = (text, value) => h(`a${as === value ? ".current" : ""}`, { href: href("episode", { run, id, as: value }) }, text);
  const { task, step, turns, tokens: count, timings } = episode;
  return () => h("div.narrow", null,
    h("h1", null, episode.id, outcome(episode)),
    factList({ task, step, turns, tokens: count, seconds: number(timings.total), group: link("group", { run, id: episode.grp }, episode.grp) }),
    h("nav.tabs", null, tab("Transcript"), tab("Tokens", "tokens")),
    as === "tokens" ? tokens(episode.segments) : transcript(episode.entries));
}

function advantage(value) {
  if (value === null) return null;
  return h(`span.badge.advantage.${value > 0 ? "good" : value < 0 ? "bad" : "plain"}`, null, `advantage ${signed(value)}`);
}

// The stretches at `depth` of `members`, which share all before it.
function branches(run, members, depth) {
  const deeper = members.filter((member) => member.branch[depth]);
  const children = Map.groupBy(deeper, (member) => `${member.branch[depth].by} ${member.branch[depth].start}`);
  return children.size > 0 && h("ul.tree", null, [...children.values()].map((sharing) => {
    const [first] = sharing, stretch = first.branch[depth], end = first.branch[depth + 1]?.start ?? Infinity;
    const replies = first.entries.filter(({ kind, number }) => kind === "reply" && number >= stretch.start && number < end);
    const said = replies.map((reply) => reply.text.replace(/```\w*/g, "").trim()).join("  ⏵  ");
    return h("li", null,
      h("div", null, h("code", { title: said }, said || "no reply"), advantage(stretch.advantage),
        end === Infinity && [outcome(first), link("episode", { run, id: first.id }, first.id)]),
      branches(run, sharing, depth + 1));
  }));
}

async function groupView({ run, id }) {
  const { members } = await ask("group", { run, id });
  if (!members.length) throw new Error("There is no such group.");
  const task = members[0].entries.find((entry) => entry.kind === "task");
  const own = (entries) => entries.filter((entry, at) => entry.kind !== "prompt" && at !== entries.findIndex(({ kind }) => kind === "task"));
  const tree = branches(run, members, 0);
  return () => [
    h("h1", null, id, h("span.aside", null, members[0].task)),
    task && transcript([task]),
    tree && h("section.card.scroll", null, h("h2", null, "Branches"), tree),
    h("div.columns", null, members.map((member) => h("section.card", null,
      h("h2", null, link("episode", { run, id: member.id }, member.id)),
      h("p.badges", null, outcome(member), advantage(member.advantage)),
      transcript(own(member.entries))))),
  ];
}
