// The frame: which view the address names, and following a live run.

const VIEWS = { curves: curvesView, tasks: tasksView, episodes: episodesView, aborts: abortsView, episode: episodeView, group: groupView };
const TABS = { curves: "Curves", tasks: "Tasks", episodes: "Episodes", aborts: "Aborts" };
const POLL_MS = 2000;

const controls = h("div"), content = h("div"), state = h("span.state");
document.querySelector("main").append(controls, content);
let stamps = {}, latest = 0;

function frame(query, names) {
  const current = Object.hasOwn(TABS, query.view) ? query.view : "episodes";
  const picker = h("select", { ariaLabel: "Run", onchange: () => (location.hash = href(current, { run: picker.value })) },
    names.map((name) => h("option", { value: name, selected: name === query.run }, name)));
  document.querySelector("header").replaceChildren(
    h("strong", null, "sandgym"),
    h("nav.tabs", null, Object.entries(TABS).map(([view, text]) =>
      h(`a${view === current ? ".current" : ""}`, { href: href(view, { run: query.run }) }, text))),
    state, picker);
  controls.replaceChildren(query.view === "episodes" ? episodeFilters(query) : "");
}

// A view fetches first and draws later, so that a slow answer cannot replace a newer one.
async function show({ keepControls } = {}) {
  const names = Object.keys(stamps), query = { run: names.at(-1), ...route() }, own = ++latest;
  if (!keepControls) frame(query, names);
  let draw;
  try {
    if (!Object.hasOwn(VIEWS, query.view) || !names.includes(query.run)) throw new Error("There is no such page or run here.");
    draw = await VIEWS[query.view](query, names);
  } catch (error) {
    draw = () => empty(error.message);
  }
  if (own !== latest) return;
  const scrolled = scrollY;
  forgetPlots();
  content.replaceChildren(h("div.view", null, draw()));
  scrollTo(0, keepControls ? scrolled : 0);
}

async function follow() {
  try {
    const now = await ask("runs"), first = !Object.keys(stamps).length, changed = JSON.stringify(now) !== JSON.stringify(stamps);
    stamps = now;
    state.textContent = REPORT ? "report" : "following";
    if (first || (changed && route().view !== "episode")) await show({ keepControls: !first });
  } catch {
    state.textContent = "the server has stopped";
  }
  if (!REPORT) setTimeout(follow, POLL_MS);
}

addEventListener("hashchange", () => show());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show({ keepControls: true }));
follow();
