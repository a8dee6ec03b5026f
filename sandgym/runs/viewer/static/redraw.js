// Replacing a view without taking from the reader their focus, the folds that they opened, or where they scrolled to.

const STATEFUL = "a, summary, details, pre, .scroll, [tabindex]";

// Names each element that can have such state, in a way that finds it again in the next drawing.
function nameElements(container) {
  const counts = new Map();
  return new Map([...container.querySelectorAll(STATEFUL)].map((element) => {
    const name = `${element.tagName} ${element.className} ${element.getAttribute("href") ?? element.ariaLabel}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${name} ${counts.get(name)}`, element];
  }));
}

function hasSelectionIn(container) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(container, true);
}

function replaceKeepingState(container, content) {
  const { scrollX: windowLeft, scrollY: windowTop } = window;
  const oldElements = nameElements(container);
  const readState = ([name, { open, scrollLeft, scrollTop }]) => ({ name, open, scrollLeft, scrollTop });
  const states = [...oldElements].map(readState);
  const focusPosition = [...oldElements.values()].indexOf(document.activeElement);

  container.replaceChildren(content);

  const newElements = nameElements(container);
  for (const { name, open, scrollLeft, scrollTop } of states) {
    const element = newElements.get(name);
    if (element && open !== undefined) element.open = open;
    if (element && (scrollLeft || scrollTop)) element.scrollTo(scrollLeft, scrollTop);
  }
  if (focusPosition >= 0) {
    // A row may have moved on to the next page. Then the focus stays where it was on this one.
    const element = newElements.get(states[focusPosition].name) ?? [...newElements.values()][focusPosition];
    element?.focus({ preventScroll: true });
  }
  scrollTo(windowLeft, windowTop);
}
