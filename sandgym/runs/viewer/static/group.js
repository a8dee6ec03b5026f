// The views of a group: all its episodes with their branches, or two of them side by side.

function advantageBadge(advantage) {
  if (isMissing(advantage)) return null;
  let tone = "plain";
  if (advantage > 0) tone = "good";
  if (advantage < 0) tone = "bad";
  return h(`span.badge.advantage.${tone}`, null, `advantage ${formatSigned(advantage)}`);
}

// Draws the tree of branch spans from `depth` down, for `members` that share all their spans before it.
function branchTree(run, members, depth) {
  const spanKey = (member) => `${member.branch[depth].by} ${member.branch[depth].start}`;
  const membersBySpan = Map.groupBy(members.filter((member) => member.branch[depth]), spanKey);
  if (!membersBySpan.size) return null;
  return h("ul.tree", null, [...membersBySpan.values()].map((spanMembers) => {
    const [first] = spanMembers;
    const span = first.branch[depth];
    const end = first.branch[depth + 1]?.start ?? Infinity;
    const isLeaf = end === Infinity;
    const text = first.entries
      .filter(({ kind, number }) => kind === "reply" && number >= span.start && number < end)
      .map((reply) => reply.text.replace(/```\w*/g, "").trim())
      .join(" → ");
    return h("li", null,
      h("div", null,
        h("code", { title: text }, text || "no reply"),
        advantageBadge(span.advantage),
        isLeaf && [resultBadge(first), episodeLink(run, first.id)]),
      branchTree(run, spanMembers, depth + 1));
  }));
}

// Draws what a group's two views begin with: its name, the tabs between them, and the task.
function groupHeading({ run, id, view }, members) {
  const task = members[0].entries.find((entry) => entry.kind === "task");
  return [
    h("h1", null, id, aside(members[0].task)),
    h("nav.tabs", null,
      tabLink(`All ${members.length}`, href("group", { run, id }), view === "group"),
      tabLink("Two side by side", href("pair", { run, id }), view === "pair")),
    task && transcript([task]),
  ];
}

const memberBadges = (member) => h("p.badges", null, resultBadge(member), advantageBadge(member.advantage));

async function groupView(query) {
  const { run, id } = query;
  const { members } = await fetchData("group", { run, id });
  const memberCard = (member) =>
    card(episodeLink(run, member.id), memberBadges(member), transcript(withoutSharedEntries(member.entries)));
  return () => {
    const tree = branchTree(run, members, 0);
    return [
      groupHeading(query, members),
      tree && card("Branches", h("div.scroll", null, tree)),
      h("div.columns", null, members.map(memberCard)),
    ];
  };
}

// Returns the two members that the address names. By default they are the best, and the one least like it in reward.
function choosePair({ left: leftId, right: rightId }, members) {
  const ranked = members.filter((member) => !isMissing(member.reward)).sort((a, b) => b.reward - a.reward);
  const left = members.find((member) => member.id === leftId) ?? ranked[0] ?? members[0];
  const distance = (member) => (isMissing(member.reward) ? -1 : Math.abs(member.reward - left.reward));
  const others = members.filter((member) => member !== left).sort((a, b) => distance(b) - distance(a));
  const right = members.find((member) => member.id === rightId) ?? others[0] ?? left;
  return { left, right };
}

async function pairView(query) {
  const { run, id } = query;
  const { members } = await fetchData("group", { run, id });
  const pair = choosePair(query, members);
  const chosenIds = { left: pair.left.id, right: pair.right.id };

  const drawSide = async (side) => {
    const episode = await fetchData("episode", { run, id: pair[side].id });
    const choice = (member) => tabLink(
      `${member.id.replace(`${id}-`, "")}: ${formatNumber(member.reward)}`,
      href("pair", { run, id, ...chosenIds, [side]: member.id }),
      member === pair[side]);
    return h("div.side", null,
      h("nav.choices", { ariaLabel: `The ${side} episode` }, members.map(choice)),
      card(episodeLink(run, episode.id), memberBadges(pair[side]), transcript(withoutSharedEntries(episode.entries))),
      reviewCards(episode));
  };
  const sides = await Promise.all(["left", "right"].map(drawSide));
  return () => [groupHeading(query, members), h("div.pair", null, sides)];
}
