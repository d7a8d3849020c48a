"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const getById = (id) => document.getElementById(id);

// All strings enter the page through `append` or `replaceChildren`, which insert them as text nodes, never as HTML.
function createElement(tagAndClasses, properties, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".").filter(Boolean);
  const created = Object.assign(document.createElement(tag), properties);
  created.classList.add(...classes);
  created.append(...flattenChildren(children));
  return created;
}

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const setChildren = (parent, ...children) => parent.replaceChildren(...flattenChildren(children));
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (error) => (Number.isFinite(error) ? `${(100 * error).toFixed(2)}%` : "not finite");
const findMax = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const computeSum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const removeDuplicates = (values) => [...new Set(values)];

function formatSize(bytes) {
  const [unit, name] =
    [
      [1e9, "GB"],
      [1e6, "MB"],
      [1e3, "kB"],
    ].find(([unit]) => bytes >= unit) ?? [];
  return unit ? `${(bytes / unit).toFixed(1)} ${name}` : `${bytes} B`;
}

// Returns "up_proj" for "model.layers.*.mlp.up_proj.weight".
function getShortName(name) {
  return name.split(".").findLast((part) => !/^(weight|\*|\d+)$/.test(part)) ?? name;
}

function renderSourceLine(source) {
  return (
    source && createElement("div.line", {}, createElement("span", {}, `${source.file}:${source.line}`), source.code)
  );
}

function matchesFilter(...texts) {
  const haystack = texts.flat().join(" ").toLowerCase();
  return getById("filter")
    .value.toLowerCase()
    .split(/\s+/)
    .every((word) => haystack.includes(word));
}

function makeClickable(target, action) {
  const onkeydown = (event) => event.key === "Enter" && event.target === target && action();
  return Object.assign(target, { tabIndex: 0, onclick: action, onkeydown });
}
