// Draws the error chart and the table of weights.

const FORMAT_COLORS = ["#4f6bed", "#12a594", "#e5932b", "#c2559f", "#7a8794", "#8e5cd9"];
const formats = removeDuplicates(
  report.layers.filter((layer) => layer.status !== "float").map((layer) => layer.format),
);
const getFormatColor = (format) => FORMAT_COLORS[formats.indexOf(format) % FORMAT_COLORS.length] ?? "#7a8794";

const outputErrors = new Map(report.comparison?.layers.map((layer) => [layer.name, layer.error ?? Infinity]));
const getChartError = (layer) => (report.comparison ? outputErrors.get(layer.name) : layer.error) ?? null;
const getFusedOps = (layer) => removeDuplicates(layer.launches.flatMap((launch) => launch.fused_ops));
const openGroups = new Set();
let currentLayer = null;

function getFilteredGroups() {
  const isShown = (layer) =>
    matchesFilter(layer.name, layer.tied, layer.format, layer.status, layer.reason, getFusedOps(layer));
  return report.groups
    .map((group) => ({ group, layers: group.layers.map((index) => report.layers[index]) }))
    .map(({ group, layers }) => ({ group, layers: matchesFilter(group.name) ? layers : layers.filter(isShown) }))
    .filter(({ layers }) => layers.length);
}

function roundUpToTick(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

function drawChart() {
  const groups = getFilteredGroups()
    .map(({ group, layers }) => ({ group, layers: layers.filter((layer) => getChartError(layer) !== null) }))
    .filter(({ layers }) => layers.length);
  const charted = groups.flatMap(({ layers }) => layers);
  const axisMax = roundUpToTick(findMax(charted.map(getChartError).filter(Number.isFinite)) || 0.01);
  const renderBar = (group, layer) =>
    createElement(
      layer === currentLayer ? "div.bar.current" : "div.bar",
      {
        title: `${layer.name}\n${layer.format}, ${formatPercent(getChartError(layer))}`,
        onclick: () => revealLayer(group, layer),
      },
      createElement("i", {
        style: `height:${100 * Math.min(1, getChartError(layer) / axisMax)}%;background:${getFormatColor(layer.format)}`,
      }),
    );
  const clusters = groups.map(({ group, layers }) =>
    createElement(
      "div.cluster",
      { style: `flex-grow:${layers.length}` },
      createElement(
        "div.bars",
        {},
        layers.map((layer) => renderBar(group, layer)),
      ),
      createElement("label", { title: group.name }, getShortName(group.name)),
    ),
  );
  const axis = [axisMax, axisMax / 2, 0].map((tick) => createElement("span", {}, `${+(100 * tick).toPrecision(3)}%`));
  const empty = getById("filter").value.trim()
    ? "No weight with a known error matches the filter."
    : "No error is known. It is measured as a weight is quantized, and files do not keep it; qfx.compare measures it again.";
  setChildren(
    getById("chart"),
    charted.length
      ? [createElement("div.axis", {}, axis), createElement("div.plot", {}, clusters)]
      : createElement("p", {}, empty),
  );
  setChildren(
    getById("legend"),
    removeDuplicates(charted.map((layer) => layer.format)).map((format) => [
      createElement("i", { style: `background:${getFormatColor(format)}` }),
      format,
    ]),
  );
}

function formatMaxError(errors, placeholder) {
  const known = errors.filter((error) => typeof error === "number");
  return known.length ? formatPercent(findMax(known)) : placeholder;
}

function describeKernel(layer) {
  const backend = { cpp: "C++", triton: "Triton" }[layer.kernels];
  return layer.status === "fused" && `${backend}, ${layer.compiled ? "compiled" : "eager"}`;
}

// Each column's heading, its CSS class, and a function that renders its cell for a group of layers.
const COLUMNS = [
  ["Shape", "", ([first]) => first.shape.join(" × ")],
  ["Format", "", ([first]) => first.format],
  ["Size", "number", (layers) => formatSize(computeSum(layers.map((layer) => layer.nbytes)))],
  [
    "Error",
    "number",
    (layers) =>
      formatMaxError(
        layers.map((layer) => layer.error),
        layers[0].status === "float" ? "" : "unknown",
      ),
  ],
  report.comparison && ["Output error", "number", (layers) => formatMaxError(layers.map(getChartError), "")],
  ["Status", "", ([first]) => createElement(`span.badge.${first.status}`, {}, first.status)],
  ["Kernel", "", ([first]) => describeKernel(first)],
  ["Fused ops", "", ([first]) => getFusedOps(first).map((op) => createElement("span.chip", {}, op))],
].filter(Boolean);

function renderTableRow(kind, name, layers, isOpen, action) {
  const count = layers.length > 1 && createElement("span.count", {}, `× ${layers.length}`);
  const cells = COLUMNS.map(([, className, cell]) => createElement(`td.${className}`, {}, cell(layers)));
  const row = createElement(
    `tr.${kind}`,
    { ariaExpanded: isOpen },
    createElement("td.name", {}, createElement("span", {}, name), count),
    cells,
  );
  return makeClickable(row, action);
}

function renderDetailRow(layer) {
  const launches = layer.launches.map((launch) =>
    createElement(
      "div",
      {},
      launch.graph === null
        ? launch.kernel
        : createElement("button.link", { onclick: () => revealKernel(launch) }, launch.kernel),
      ` ${launch.regime}, ${launch.graph === null ? "eager" : `graph ${launch.graph}`}`,
    ),
  );
  const fields = [
    ["Why", layer.reason],
    ["What to do", layer.advice],
    ["Used at", renderSourceLine(layer.source)],
    ["Kernels", launches],
    ["Tied to", layer.tied.join(", ")],
    ["In float", formatSize(layer.float_nbytes)],
  ].filter(([, value]) => flattenChildren([value]).length);
  const list = createElement(
    "dl",
    {},
    fields.map(([term, value]) => [createElement("dt", {}, term), createElement("dd", {}, value)]),
  );
  return createElement("tr.detail", {}, createElement("td", { colSpan: COLUMNS.length + 1 }, list));
}

function renderLayerRows(kind, layer) {
  const isOpen = layer === currentLayer;
  const toggleRow = () => {
    currentLayer = isOpen ? null : layer;
    drawWeights();
  };
  return [renderTableRow(kind, layer.name, [layer], isOpen, toggleRow), isOpen && renderDetailRow(layer)];
}

function renderGroupRows({ group, layers }) {
  if (layers.length === 1) return renderLayerRows("layer", layers[0]);
  const isOpen = openGroups.has(group);
  const toggleRow = () => {
    openGroups[isOpen ? "delete" : "add"](group);
    currentLayer = isOpen ? null : layers[0];
    drawWeights();
  };
  return [
    renderTableRow("group", group.name, layers, isOpen, toggleRow),
    isOpen && layers.map((layer) => renderLayerRows("layer.inner", layer)),
  ];
}

function drawWeights() {
  const body = document.querySelector("#weights tbody"),
    focused = [...body.rows].indexOf(document.activeElement);
  const headings = COLUMNS.map(([heading, className]) => createElement(`th.${className}`, {}, heading));
  const rows = getFilteredGroups().map(renderGroupRows);
  setChildren(
    document.querySelector("#weights thead"),
    createElement("tr", {}, createElement("th", {}, "Weight"), headings),
  );
  setChildren(body, rows.length ? rows : createElement("tr", {}, createElement("td", {}, "No weight matches.")));
  body.rows[focused]?.focus({ preventScroll: true });
  drawChart();
}

function revealLayer(group, layer) {
  openGroups.add(group);
  currentLayer = layer;
  drawWeights();
  document.querySelector("tr.detail")?.scrollIntoView({ block: "center" });
}
