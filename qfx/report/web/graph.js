// Draws a graph before and after the pass, side by side. Unchanged nodes share a row, and edges are in the margin.

const ROW_HEIGHT = 22,
  MARGIN_WIDTH = 34;
let currentGraphIndex = 0,
  currentNode = null;

function alignRows(graph) {
  const [before, after] = [graph.nodes_before, graph.nodes_after].map((nodes) =>
    nodes.filter((node) => node.op !== "input"),
  );
  const rows = [];
  for (let b = 0, a = 0; b < before.length || a < after.length;) {
    const isChange = before[b]?.rewritten || after[a]?.rewritten;
    const shouldAdvance = (node) => node && (node.rewritten || !isChange);
    rows.push([shouldAdvance(before[b]) ? before[b++] : null, shouldAdvance(after[a]) ? after[a++] : null]);
  }
  return rows;
}

// Returns `rows`, with each run of hidden rows replaced by its length.
function collapseRows(rows) {
  const isMarked = (row) => row?.some((node) => node?.rewritten || node?.unmatched);
  const isMatch = (row) => row.some((node) => node && matchesFilter(node.name, node.op, node.weights));
  const isFiltered = getById("filter").value.trim() && rows.some(isMatch);
  const showsAll = getById("all-nodes").checked || !rows.some(isMarked);
  const shown = [];
  rows.forEach((row, index) => {
    const isVisible = isFiltered
      ? isMatch(row)
      : showsAll || [-1, 0, 1].some((offset) => isMarked(rows[index + offset]));
    if (isVisible || row.includes(currentNode ?? NaN)) shown.push(row);
    else shown.push(typeof shown.at(-1) === "number" ? shown.pop() + 1 : 1);
  });
  return shown;
}

function createSvgElement(tag, attributes) {
  const created = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => created.setAttribute(name, value));
  return created;
}

function renderEdges(nodes) {
  const image = createSvgElement("svg", { width: MARGIN_WIDTH, height: nodes.length * ROW_HEIGHT });
  const heights = new Map(nodes.map((node, index) => [node?.name, (index + 0.5) * ROW_HEIGHT]));
  const x = MARGIN_WIDTH - 7;
  for (const node of nodes.filter((entry) => entry?.name)) {
    const y = heights.get(node.name);
    for (const input of node.inputs.filter((name) => heights.has(name))) {
      const from = heights.get(input),
        controlX = x - Math.min(34, 11 * Math.log2((y - from) / ROW_HEIGHT));
      const isCurrent = nodes.includes(currentNode) && [node.name, input].includes(currentNode?.name);
      const d = `M${x},${from} C${controlX},${from} ${controlX},${y} ${x},${y}`;
      image.prepend(createSvgElement("path", { d, class: isCurrent ? "current" : "" }));
    }
    image.append(createSvgElement("circle", { cx: x, cy: y, r: 3, class: node.rewritten ? "rewritten" : "" }));
  }
  return image;
}

function renderNodeRow(node) {
  if (node === null) return createElement("div.gap");
  if (typeof node === "number") {
    const onclick = () => getById("all-nodes").checked || getById("all-nodes").click();
    return createElement("div.skipped", { onclick }, formatCount(node, "more node"));
  }
  const row = createElement(
    "div.node",
    { title: [`${node.name} = ${node.op}(${node.inputs.join(", ")})`, node.type, ...node.weights].join("\n") },
    createElement("b", {}, node.op.replace(/^aten\./, "")),
    node.weights.map((name) => createElement("span.chip", {}, getShortName(name))),
    node.unmatched && createElement("span.badge.dequantized", {}, "reads a float copy"),
    createElement("span.type", {}, node.type),
  );
  row.classList.toggle("rewritten", node.rewritten);
  row.classList.toggle("current", node === currentNode);
  row.classList.toggle("same-kernel", Boolean(node.kernel) && node.kernel === currentNode?.kernel);
  return makeClickable(row, () => selectNode(currentGraphIndex, node));
}

function drawGraph() {
  if (!report.graphs.length) return;
  const allRows = alignRows(report.graphs[currentGraphIndex]),
    rows = collapseRows(allRows);
  ["before", "after"].forEach((id, side) => {
    const nodes = rows.map((row) => (typeof row === "number" ? row : row[side]));
    setChildren(getById(id), renderEdges(nodes), nodes.map(renderNodeRow));
    const all = allRows.map((row) => row[side]).filter(Boolean),
      changed = all.filter((node) => node.rewritten);
    setChildren(
      getById(`${id}-count`),
      `${formatCount(all.length, "node")}, ${changed.length} ${side ? "new" : "rewritten"}`,
    );
  });
}

function renderGraphTab(graph, graphIndex) {
  const input = graph.nodes_before.find(
    (node) => node.op === "input" && node.type.includes(",") && !node.weights.length,
  );
  const tab = createElement(
    "button",
    { onclick: () => selectNode(graphIndex, findFirstMatmul(graph)) },
    `Graph ${graphIndex}`,
    createElement(
      "small",
      {},
      [input?.type, `serves ${formatCount(graph.layers.length, "weight")}`].filter(Boolean).join(", "),
    ),
  );
  tab.classList.toggle("current", graphIndex === currentGraphIndex);
  return tab;
}

const findFirstMatmul = (graph) => graph.nodes_after.find((node) => node.kernel && node.op.startsWith("qfx.")) ?? null;

function selectNode(graphIndex, node) {
  const hadFocus = getById("nodes").contains(document.activeElement);
  [currentGraphIndex, currentNode] = [graphIndex, node];
  setChildren(getById("tabs"), report.graphs.map(renderGraphTab));
  const { recompile } = report.graphs[graphIndex];
  setChildren(
    getById("recompile"),
    recompile && ["A recompile. The guard that failed is ", createElement("code", {}, recompile)],
  );
  drawGraph();
  showSource(graphIndex, node);
  if (hadFocus) getById("nodes").querySelector(".node.current")?.focus({ preventScroll: true });
}

function revealKernel(launch) {
  const nodes = report.graphs[launch.graph].nodes_after.filter((node) => node.kernel === launch.kernel);
  selectNode(launch.graph, nodes.find((node) => node.weights.length) ?? nodes[0] ?? null);
  getById("nodes").querySelector(".node.current")?.scrollIntoView({ block: "center" });
  getById("graphs").scrollIntoView();
}
