// An episode's exact tokens, and which of them carried loss.

const PROMPT_TOKENS_SHOWN = 40;

// Draws the token at `offset` in a segment that begins at position `start`.
function tokenSpan(segment, start, offset, carriesLoss) {
  const logprob = segment.logprobs?.[offset];
  const isSampled = logprob !== undefined;
  const hasLoss = isSampled && carriesLoss;
  const facts = [`position ${start + offset}`, `id ${segment.ids[offset]}`, hasLoss ? "loss" : "no loss"];
  if (isSampled) facts.push(`log-prob ${formatNumber(logprob)}`, `version ${segment.versions?.[offset]}`);
  const style = isSampled ? { "--surprise": `${Math.min(70, -logprob * 18)}%` } : {};
  const text = segment.pieces[offset].replaceAll("\n", "↵\n") || "·";
  const token = h("span.token", { title: facts.join(" · "), style }, text);
  token.classList.toggle("sampled", isSampled);
  token.classList.toggle("trained", hasLoss);
  return token;
}

// Has `readout` describe the token of `block` that the pointer is on, or that the arrow keys have moved to.
function addTokenReadout(block, readout) {
  const pointAt = (token) => {
    document.querySelector(".token.current")?.classList.remove("current");
    token.classList.add("current");
    readout.replaceChildren(token.title);
  };
  block.onmouseover = ({ target }) => target.matches(".token") && pointAt(target);
  block.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    const tokens = [...block.querySelectorAll(".token")].filter((token) => token.checkVisibility());
    const next = tokens[tokens.indexOf(block.querySelector(".current")) + move];
    if (!next) return;
    pointAt(next);
    next.scrollIntoView({ block: "nearest" });
  };
}

function tokenLegend(carriesLoss) {
  const role = carriesLoss ? "carries loss" : "sampled, no loss";
  const tag = carriesLoss ? "span.sampled.trained" : "span.sampled";
  const swatch = (surprise, text) => h(tag, { style: { "--surprise": surprise } }, `${role}, ${text}`);
  return h("p.note", null, h("span", null, "given to the model"), swatch("0%", "likely"), swatch("60%", "unlikely"));
}

// Draws a trajectory's tokens. A new block begins wherever a segment does not continue the one before it.
function tokenBlocks({ segments, carries_loss: carriesLoss }) {
  if (!segments.some((segment) => segment.ids.length)) return emptyNote("This episode has no tokens.");
  const hint = "Point at a token, or use the arrow keys, for its position, id, log-prob and version.";
  const readout = h("p.readout", { ariaLive: "polite" }, hint);
  const blocks = [];
  const ends = [];
  segments.forEach((segment, index) => {
    const start = segment.parent === null ? 0 : ends[segment.parent];
    ends.push(start + segment.ids.length);
    if (index === 0 || segment.parent !== index - 1) {
      blocks.push(h("pre.card.tokens", { tabIndex: 0 }, start > 0 && aside(`continues after token ${start - 1}\n`)));
      addTokenReadout(blocks.at(-1), readout);
    }
    const tokens = segment.ids.map((_, offset) => tokenSpan(segment, start, offset, carriesLoss));
    // A long prompt would push what was sampled off the screen.
    const isLongPrompt = segment.parent === null && tokens.length > 2 * PROMPT_TOKENS_SHOWN;
    const folded = isLongPrompt ? tokens.splice(0, tokens.length - PROMPT_TOKENS_SHOWN) : [];
    blocks.at(-1).append(h("span", null, isLongPrompt && fold(`the first ${folded.length} tokens`, folded), tokens));
  });
  return [tokenLegend(carriesLoss), readout, blocks];
}
