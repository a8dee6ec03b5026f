// An episode's transcript.

const ENTRY_HEADINGS = { task: "Task", reply: "Model", action: "Action", observation: "Output", grader: "Grader" };
const CONVERSATION_HEADINGS = {
  "sub-agent": "A sub-agent or a side request begins",
  compaction: "Compaction: the history is rewritten",
  "new conversation": "A new conversation begins",
};

const textBlock = (text) => h("pre", null, text.trimEnd());

function transcriptEntry({ kind, text, label, reasoning, input }) {
  if (kind === "attempt") return h("div.attempt", null, text);
  if (kind === "prompt") return h("div.entry", null, fold("System prompt and examples", textBlock(text)));
  if (kind === "conversation") {
    return h("div.entry.conversation", null, fold(CONVERSATION_HEADINGS[label], textBlock(text)));
  }
  const placeholder = kind === "observation" ? h("pre.aside", null, "no output") : null;
  return [
    Boolean(input) && transcriptEntry({ kind: "observation", text: input }),
    h(`div.entry.${kind}`, null,
      h("div.who", null, ENTRY_HEADINGS[kind], aside(label)),
      Boolean(reasoning) && fold(`Reasoning, ${formatCount(reasoning.length, "character")}`, textBlock(reasoning)),
      text.trim() ? textBlock(text) : placeholder),
  ];
}

// Draws the entries in order, with each stretch of a sub-agent's set in.
function transcript(entries) {
  const root = h("div.transcript");
  let parent = root;
  for (const entry of entries) {
    if (!entry.is_sub_agent) parent = root;
    else if (parent === root) parent = root.appendChild(h("div.transcript.sub-agent"));
    parent.append(...[transcriptEntry(entry)].flat(Infinity).filter(Boolean));
  }
  return root;
}

// Drops the prompt and the first instruction, which all of a group's episodes share.
function withoutSharedEntries(entries) {
  const firstTask = entries.findIndex(({ kind }) => kind === "task");
  return entries.filter((entry, index) => entry.kind !== "prompt" && index !== firstTask);
}
