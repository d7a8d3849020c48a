// Draws the generated source pane.

const TOKENS = new RegExp(
  [
    /(?<comment>\/\/ .*|# .*)/,
    /(?<string>"[^"\n]*"|'[^'\n]*')/,
    /(?<qfx>\bqfx\w*(?:::\w+)?)/,
    /(?<keyword>#\w+|\b(?:auto|const|constexpr|def|else|extern|for|if|import|inline|return|struct|template|void)\b)/,
    /(?<number>\b\d[\w.]*)/,
  ]
    .map((token) => token.source)
    .join("|"),
  "g",
);

function highlightCode(code) {
  const pre = createElement("pre");
  let end = 0;
  for (const match of code.matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    pre.append(code.slice(end, match.index), createElement(`span.${kind}`, {}, match[0]));
    end = match.index + match[0].length;
  }
  pre.append(code.slice(end));
  return pre;
}

// Scrolls past the preamble that every kernel repeats.
function scrollToFunction(pre, code) {
  const start = code.search(/^(extern "C"|def triton_| *def call\()/m);
  const lineHeight = parseFloat(getComputedStyle(pre).lineHeight);
  pre.scrollTop = start > 0 ? lineHeight * (code.slice(0, start).split("\n").length - 1) : 0;
}

function getSourceTabs(graph, node, launch) {
  const choices = [];
  if (node?.kernel) choices.push(["Kernel", graph.kernels[node.kernel]]);
  if (launch?.core) choices.push(["GEMM library", report.cores[launch.core]]);
  return [...choices, ["Whole graph", graph.code || "# Nothing was generated: this graph runs as it was traced."]];
}

function showSource(graphIndex, node) {
  const graph = report.graphs[graphIndex];
  const launches = report.layers.flatMap((layer) => layer.launches);
  const launch = node && launches.find((entry) => entry.graph === graphIndex && entry.kernel === node.kernel);
  const body = createElement("div.body");
  const buttons = getSourceTabs(graph, node, launch).map(([label, code]) => {
    const onclick = () => {
      buttons.forEach((other) => other.classList.toggle("current", other === button));
      setChildren(body, highlightCode(code));
      scrollToFunction(body.firstChild, code);
    };
    const button = createElement("button", { onclick }, label);
    return button;
  });
  const fused = launch?.fused_ops.length ? `, with ${launch.fused_ops.join(", ")} fused in` : "";
  const kernelLabel = node?.kernel || "No kernel of its own: it is a view, or a call in the graph's wrapper";
  setChildren(
    getById("source"),
    createElement(
      "div.source-header",
      {},
      createElement(
        "div.title",
        {},
        createElement("h3", {}, node ? node.op : "Generated source"),
        createElement("nav", {}, buttons),
      ),
      node && createElement("div.kernel", {}, kernelLabel, launch && ` (${launch.regime}${fused})`),
      renderSourceLine(node?.source),
    ),
    body,
  );
  buttons[0].click();
}
