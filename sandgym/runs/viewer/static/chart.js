// A line chart by step.

const CHART_HEIGHT = 190;
const FEW_POINTS = 12; // with fewer, each is marked
// 1, 2, 5, 10, 20, ...: whole numbers only, since there is no half step.
const STEP_TICK_SPACINGS = [0, 1, 2, 3, 4, 5].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const seriesColour = (index) => cssValue(`--series-${index % 6}`);
let livePlots = [];
let zoomedSteps = null; // the range that the reader has dragged out, which outlasts a redraw
let keyboardStep = null;
const hiddenSeries = new Set(); // those that the reader has switched off in a legend, by chart and label

// Frees the charts that are no longer on the page.
function destroyDetachedPlots() {
  for (const { plot, observer } of livePlots.filter(({ plot }) => !plot.root.isConnected)) {
    observer.disconnect();
    plot.destroy();
  }
  livePlots = livePlots.filter(({ plot }) => plot.root.isConnected);
}

// Plots each of `series`, which is { label, colourIndex, key, lines }: the value of `key` in each metrics line.
// All charts have the same `steps`, so that pointing at one never shows another step's value in the others.
// Choosing a step goes to `linkToStep(step)`. Returns null if there is nothing to plot.
function chart({ title, series, steps, asPercent, linkToStep }) {
  const shown = series
    .map((item) => ({ ...item, lines: item.lines.filter((line) => !isMissing(line[item.key])) }))
    .filter((item) => item.lines.length);
  if (!shown.length) return null;
  const columns = shown.map(({ lines, key }) => {
    const valueByStep = new Map(lines.map((line) => [line.step, line[key]]));
    return steps.map((step) => valueByStep.get(step) ?? null);
  });
  const container = h("div.plot", { tabIndex: 0, role: "group", ariaLabel: title });
  const plot = new uPlot(plotOptions(title, shown, asPercent), [steps, ...columns], container);
  if (zoomedSteps) plot.setScale("x", zoomedSteps);
  addStepChoice(plot, container, linkToStep);

  const observer = new ResizeObserver(() => {
    if (container.clientWidth) plot.setSize({ width: container.clientWidth, height: CHART_HEIGHT });
    if (document.activeElement === container) pointAtStep(plot, keyboardStep);
  });
  observer.observe(container);
  livePlots.push({ plot, observer });
  return h("section.card.chart", null, h("h2", null, title), container);
}

function plotOptions(title, series, asPercent) {
  const format = asPercent ? formatPercent : formatNumber;
  const axis = { stroke: cssValue("--muted"), font: `11px ${cssValue("--sans")}`, ticks: { show: false } };
  const rangeFromZero = (_, low, high) => [Math.min(0, low), high > 0 ? high * 1.08 : 1];
  const describeSeries = ({ label, colourIndex, lines, key }) => {
    const latest = `${format(lines.at(-1)[key])} at step ${lines.at(-1).step}`;
    return {
      label,
      show: !hiddenSeries.has(`${title} ${label}`),
      stroke: seriesColour(colourIndex),
      width: 2,
      spanGaps: true,
      points: { show: lines.length < FEW_POINTS, size: 6, fill: seriesColour(colourIndex) },
      value: (_, value, __, index) => (isMissing(index) ? latest : format(value)),
    };
  };
  const noteZoom = (plot) => {
    const { left, width } = plot.select;
    if (width) zoomedSteps = { min: plot.posToVal(left, "x"), max: plot.posToVal(left + width, "x") };
  };
  const noteHidden = (plot) => {
    for (const { label, show } of plot.series.slice(1)) hiddenSeries[show ? "delete" : "add"](`${title} ${label}`);
  };
  return {
    width: 300,
    height: CHART_HEIGHT,
    cursor: { sync: { key: "step" }, y: false, drag: { dist: 4 } },
    hooks: { setSelect: [noteZoom], setSeries: [noteHidden] },
    scales: {
      x: { time: false, range: (_, low, high) => [low, Math.max(high, low + 1)] },
      y: { range: asPercent ? () => [0, 1] : rangeFromZero },
    },
    axes: [
      { ...axis, size: 26, grid: { show: false }, incrs: STEP_TICK_SPACINGS },
      { ...axis, size: 50, grid: { stroke: cssValue("--line"), width: 1 }, values: (_, ticks) => ticks.map(format) },
    ],
    series: [{ label: "step", value: (_, step) => step ?? NO_VALUE }, ...series.map(describeSeries)],
  };
}

// Lets a click, or the arrow keys and Enter, choose a step.
function addStepChoice(plot, container, linkToStep) {
  const [steps] = plot.data;
  const openStep = (index) => {
    if (!isMissing(index)) location.hash = linkToStep(steps[index]);
  };
  plot.over.onclick = (event) => openStep(plot.posToIdx(event.clientX - plot.over.getBoundingClientRect().left));
  container.onkeydown = (event) => {
    const index = plot.cursor.idx ?? steps.length;
    const target = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: steps.length }[event.key];
    if (event.key === "Enter") openStep(plot.cursor.idx);
    if (target === undefined) return;
    event.preventDefault();
    keyboardStep = steps[Math.max(0, Math.min(target, steps.length - 1))];
    pointAtStep(plot, keyboardStep);
  };
}

function pointAtStep(plot, step) {
  if (!isMissing(step)) plot.setCursor({ left: Math.max(0, plot.valToPos(step, "x")), top: 0 });
}

function zoomOut() {
  zoomedSteps = null;
  for (const { plot } of livePlots) plot.setScale("x", { min: plot.data[0][0], max: plot.data[0].at(-1) });
}
