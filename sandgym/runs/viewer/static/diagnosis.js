// What stands above a view: the diagnosis of its run, and any file that is damaged.

// Sets each `key` in a finding's advice as code.
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", null, part) : part));

function findingItem(run, { title, figure, advice, examples }) {
  return h("li", null,
    h("p", null, h("strong", null, `${title}: `), figure),
    h("p", null, withCode(advice)),
    examples.length > 0 && h("p.note", null, "Examples:", examples.map((id) => episodeLink(run, id))));
}

function diagnosisCard(run, findings, isOpen) {
  if (!findings.length) return null;
  const titles = [...new Set(findings.map((finding) => finding.title))];
  return h("details.card.diagnosis", { open: isOpen },
    h("summary", null, `Diagnosis: ${titles.join(". ")}`),
    h("ul", null, findings.map((finding) => findingItem(run, finding))));
}

function damageNotices({ name, damage }) {
  return damage.map((text) => h("p.card.damage", null, h("strong", null, `${name}: `), text));
}
