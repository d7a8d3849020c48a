// Draws the summary cards and the findings, and initializes the page.

function renderCard(label, value, caption, fractions = []) {
  const meter = fractions.map(([kind, fraction]) => createElement(`i.${kind}`, { style: `width:${100 * fraction}%` }));
  return createElement(
    "div.card",
    {},
    createElement("h3", {}, label),
    createElement("div.card-value", {}, value),
    meter.length > 0 && createElement("div.meter", {}, meter),
    createElement("p", {}, caption),
  );
}

function renderSizeCard() {
  const { nbytes, float_nbytes } = report;
  const saving = nbytes < float_nbytes && createElement("small", {}, `${(float_nbytes / nbytes).toFixed(1)}× smaller`);
  const caption = `from ${formatSize(float_nbytes)} in float${report.keeps_float ? ", which the backend keeps too" : ""}`;
  return renderCard("Size", [formatSize(nbytes), saving], caption, [["stored", Math.min(1, nbytes / float_nbytes)]]);
}

function renderStatusCard() {
  const total = report.layers.length;
  const counts = ["fused", "dequantized", "float", "unused"].map((status) => [
    status,
    report.layers.filter((layer) => layer.status === status).length,
  ]);
  const others = counts
    .slice(1)
    .filter(([, count]) => count)
    .map(([status, count]) => `${count} ${status}`);
  const caption = others.join(", ") || "kernels read the codes, with no float copy";
  const value = [counts[0][1], createElement("small", {}, `of ${formatCount(total, "weight")}`)];
  return renderCard(
    "Fused",
    value,
    caption,
    counts.map(([status, count]) => [status, count / total]),
  );
}

function renderErrorCard() {
  const measured = report.layers
    .filter((layer) => getChartError(layer) !== null)
    .sort((a, b) => getChartError(a) - getChartError(b));
  const label = report.comparison ? "Output error" : "Weight error";
  if (!measured.length) return renderCard(label, "unknown", "qfx.compare can measure it");
  const outputError = report.comparison?.has_output ? (report.comparison.output_error ?? Infinity) : null;
  const worst = measured.at(-1);
  const [error, scope] =
    outputError === null
      ? [getChartError(measured[measured.length >> 1]), "median layer"]
      : [outputError, "whole model"];
  const caption = `worst: ${formatPercent(getChartError(worst))} in ${worst.name.replace(/^model\.|\.weight$/g, "")}`;
  return renderCard(label, [formatPercent(error), createElement("small", {}, scope)], caption);
}

function renderGraphsCard() {
  const recompiles = report.graphs.filter((graph) => graph.recompile).length;
  const kernels = computeSum(report.graphs.map((graph) => Object.keys(graph.kernels).length));
  const value = [
    formatCount(report.graphs.length, "graph"),
    kernels > 0 && createElement("small", {}, formatCount(kernels, "kernel")),
  ];
  return renderCard(
    "Compiled",
    value,
    `${formatCount(report.graph_breaks.length, "graph break")}, ${formatCount(recompiles, "recompile")}`,
  );
}

function renderFinding(kind, badge, subject, message, ...details) {
  const content = createElement("div", {}, subject && createElement("b", {}, subject), message, details);
  return createElement(
    "div.finding",
    {},
    createElement("div", {}, createElement(`span.badge.${kind}`, {}, badge)),
    content,
  );
}

function drawFindings() {
  const unfused = ["dequantized", "float"].flatMap((status) =>
    getFilteredGroups()
      .filter(({ layers }) => layers[0].status === status)
      .map(({ group, layers: [first] }) =>
        renderFinding(
          status,
          status,
          group.name,
          first.reason,
          renderSourceLine(first.source),
          createElement("p", {}, first.advice),
        ),
      ),
  );
  const overrides =
    report.comparison?.overrides && createElement("pre", { id: "overrides" }, report.comparison.overrides);
  const findings = flattenChildren([
    overrides &&
      renderFinding(
        "fused",
        "suggestion",
        "",
        "Quantize the float model again, with more precise formats for the worst layers:",
        overrides,
      ),
    unfused,
    report.graph_breaks.map((entry) =>
      renderFinding("float", "graph break", "", entry.reason, renderSourceLine(entry.source)),
    ),
  ]);
  setChildren(getById("findings"), getById("findings").firstChild, createElement("div.list", {}, findings));
  getById("findings").hidden = !findings.length;
}

function drawFilteredViews() {
  drawFindings();
  drawWeights();
  drawGraph();
}

setChildren(getById("cards"), renderSizeCard(), renderStatusCard(), renderErrorCard(), renderGraphsCard());
getById("error-kind").textContent = report.comparison
  ? "Relative error of each layer's output, on the float model's inputs"
  : "Relative error of each weight; repeated blocks run from left to right";
getById("filter").oninput = drawFilteredViews;
getById("all-nodes").onchange = drawGraph;
getById("graphs").hidden = !report.graphs.length;
drawFilteredViews();
if (report.graphs.length) selectNode(0, findFirstMatmul(report.graphs[0]));
