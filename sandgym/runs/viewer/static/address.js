// The address names the view and all that is chosen in it, so that a link shows someone else the same.

const TYPING_DELAY_MS = 200;

// Turns the address "#episodes?run=a" into { view: "episodes", run: "a" }.
function parseAddress() {
  const [view, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { ...Object.fromEntries(new URLSearchParams(query)), view: view || "curves" };
}

// The inverse of parseAddress. Empty values are left out.
function href(view, query) {
  const given = Object.entries(query).filter(([key, value]) => key !== "view" && value !== "" && !isMissing(value));
  return `#${view}?${new URLSearchParams(given)}`;
}

const link = (view, query, ...children) => h("a", { href: href(view, query) }, children);
const episodeLink = (run, id) => link("episode", { run, id }, id);

function tabLink(text, target, isCurrent) {
  return h(isCurrent ? "a.current" : "a", { href: target, ariaCurrent: isCurrent ? "page" : null }, text);
}

// Makes a form whose fields are part of the address. A change to one draws the view again, and not the form.
function addressForm({ view, run }, ...fields) {
  const form = h("form.filters", null, fields);
  let timer;
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (!form.isConnected) return; // a link was followed meanwhile
      history.replaceState(null, "", href(view, { run, ...Object.fromEntries(new FormData(form)) }));
      showView();
    }, TYPING_DELAY_MS);
  };
  return form;
}

// Links to the pages before and after the one in `query`, of a list of `total` items.
function pageLinks(query, total, pageSize, [previousText, nextText]) {
  const page = Number(query.page) || 0;
  return [
    page > 0 && link(query.view, { ...query, page: page - 1 }, previousText),
    (page + 1) * pageSize < total && link(query.view, { ...query, page: page + 1 }, nextText),
  ];
}

function takePage(items, query, pageSize) {
  const start = pageSize * (Number(query.page) || 0);
  return items.slice(start, start + pageSize);
}
