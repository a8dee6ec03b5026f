// The page's frame: shows the view that the address names, and follows live runs.

// `load` fetches a view's data and returns a function that draws it, so that a slow answer cannot replace a newer one.
// `controls` stand above it, and are not drawn again while they are in use.
const VIEWS = {
  curves: { tab: "Curves", load: curvesView, hasDiagnosis: true },
  tasks: { tab: "Tasks", load: tasksView, controls: taskControls, hasDiagnosis: true },
  episodes: { tab: "Episodes", load: episodesView, controls: episodeFilters, hasDiagnosis: true },
  aborts: { tab: "Aborts", load: abortsView, hasDiagnosis: true },
  compare: { tab: "Compare", load: compareView, controls: compareControls },
  episode: { load: episodeView },
  group: { load: groupView },
  pair: { load: pairView },
};
const POLL_MS = 2000;

const header = document.querySelector("header");
const main = document.querySelector("main");
const noticeArea = h("div");
const controlArea = h("div");
const viewArea = h("div");
const connectionState = h("span.state", { role: "status" });
main.append(noticeArea, controlArea, viewArea);

let runs = [];
let latestRequest = 0;
let drawnChoices = ""; // the runs and evaluations that the controls offer
let drawnRuns = "";

const listChoices = () => JSON.stringify(runs.map(({ name, is_open, evaluations }) => [name, is_open, evaluations]));

// Returns what the address names. If that is no run, it takes one, so that a run that starts later changes nothing.
function readQuery() {
  const query = parseAddress();
  if (!query.run && runs.length) {
    query.run = (runs.findLast((run) => run.is_open) ?? runs.at(-1)).name;
    history.replaceState(null, "", href(query.view, query));
  }
  return query;
}

const findView = (name) => (Object.hasOwn(VIEWS, name) ? VIEWS[name] : null);

function drawControls() {
  const query = readQuery();
  const view = findView(query.view);
  const currentTab = view?.tab ? query.view : "episodes";
  const tabs = Object.entries(VIEWS)
    .filter(([, { tab }]) => tab)
    .map(([name, { tab }]) => tabLink(tab, href(name, { run: query.run }), name === currentTab));
  const options = runs.map(({ name, is_open }) => [name, is_open ? name : `${name} (damaged)`]);
  const runPicker = Object.assign(dropDown("run", options, query.run), { ariaLabel: "Run", tabIndex: 0 });
  runPicker.onchange = () => (location.hash = href(currentTab, { run: runPicker.value }));
  const bar = h("div.bar", null,
    h("strong", null, "sandgym"), h("nav.tabs", null, tabs), connectionState, runs.length > 0 && runPicker);
  replaceKeepingState(header, bar);
  controlArea.replaceChildren(view?.controls?.(query, runs) ?? "");
  drawnChoices = listChoices();
}

// Returns a function that draws the view, and one that draws what stands above it.
async function loadView(query) {
  const view = findView(query.view);
  const run = runs.find(({ name }) => name === query.run);
  const damaged = query.view === "curves" ? runs : runs.filter((item) => item === run);
  let findings = [];
  const drawNotices = () => [damaged.map(damageNotices), diagnosisCard(query.run, findings, query.view === "curves")];
  try {
    if (!runs.length) throw new Error("There is no run here yet. One will appear when it starts.");
    if (!view || !run) throw new Error("There is no such page or run here.");
    if (!run.is_open) throw new Error("This run cannot be opened. Choose another at the top.");
    const drawView = await view.load(query, runs);
    if (view.hasDiagnosis) findings = await fetchData("diagnosis", { run: query.run });
    return { drawView, drawNotices };
  } catch (error) {
    return { drawView: () => emptyNote(error.message), drawNotices };
  }
}

// Draws the view that the address names. `isNewPage` starts it afresh, and `isUpdate` gives way to selected text.
async function showView({ isNewPage, isUpdate } = {}) {
  const request = ++latestRequest;
  const shownRuns = JSON.stringify(runs);
  const { drawView, drawNotices } = await loadView(readQuery());
  if (request !== latestRequest || (isUpdate && isSelecting())) return;
  if (isNewPage) {
    const hadFocus = main.contains(document.activeElement) || document.activeElement === document.body;
    noticeArea.replaceChildren();
    viewArea.replaceChildren();
    if (hadFocus && drawnRuns) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  replaceKeepingState(noticeArea, h("div.view.notices", null, drawNotices()));
  replaceKeepingState(viewArea, h("div.view", null, drawView()));
  destroyDetachedPlots();
  drawnRuns = shownRuns;
}

async function showNewPage() {
  zoomedSteps = null;
  drawControls();
  await showView({ isNewPage: true });
}

const isSelecting = () => hasSelectionIn(viewArea) || hasSelectionIn(noticeArea) || main.matches(":active");

// Brings the page up to date with the runs, leaving alone whatever the reader is using.
async function updatePage() {
  const isChoosing = document.activeElement.matches("input, select");
  if (listChoices() !== drawnChoices && !isChoosing) drawControls();
  const isOneEpisode = parseAddress().view === "episode" && viewArea.querySelector("h1"); // which does not change
  if (JSON.stringify(runs) !== drawnRuns && !isOneEpisode && !isSelecting()) await showView({ isUpdate: true });
}

async function pollRuns() {
  try {
    runs = await fetchData("runs");
    if (REPORT) connectionState.textContent = "report";
    else connectionState.textContent = isSelecting() ? "paused while text is selected" : "following";
    await (drawnRuns ? updatePage() : showNewPage());
  } catch (error) {
    connectionState.textContent = error instanceof TypeError ? "the server has stopped" : error.message;
  }
  if (!REPORT) setTimeout(pollRuns, POLL_MS);
}

addEventListener("hashchange", showNewPage);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showView());
pollRuns();
