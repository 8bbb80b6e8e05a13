"use strict";
const $ = (id) => document.getElementById(id);
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
const entriesOf = (base64) => new Uint32Array(bytesOf(base64).buffer);
const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));

const data = JSON.parse($("data").textContent);
const [nLayers, nHeads] = data.shape;
const texts = [...data.prompt, ...data.reply];
const nPrompt = data.prompt.length;
const headEntries = entriesOf(data.heads);
const headMass = bytesOf(data.headMass);
const isFrame = (piece) => piece < data.content[0] || (piece >= data.content[1] && piece < nPrompt);
const nameOf = (piece) => texts[piece].trim() || JSON.stringify(texts[piece]);
const state = { step: 0, source: 0, head: null, held: false, lit: [] };

const spans = texts.map((text, piece) => make("span", { className: isFrame(piece) ? "frame" : "" }, text));
const cells = Array.from({ length: nLayers * nHeads }, (_, head) => make("i", { title: headName(head) }));
const buttons = data.sources.map((source, index) => {
  source.entries = entriesOf(source.entries);
  return make("button", { onclick: () => show({ source: index, head: null }) }, source.title);
});

function headName(head) {
  return `${Math.floor(head / nHeads)}-${head % nHeads}`;
}

/** The chosen map at the chosen step: values by piece, strongest first, and the mass on sink, template and text. */
function currentMap() {
  const source = data.sources[state.source];
  const [all, row, nRows] =
    state.head === null
      ? [source.entries, state.step, data.reply.length]
      : [headEntries, state.step * cells.length + state.head, data.reply.length * cells.length];
  const size = all.length / nRows;
  const values = new Map();
  for (const entry of all.subarray(row * size, (row + 1) * size)) {
    if (entry & 4095) values.set(entry >>> 12, (values.get(entry >>> 12) ?? 0) + 2 ** ((entry & 4095) / 32 - 96));
  }
  const mass = state.head === null ? source.mass[state.step] : [0, 1, 2].map((i) => headMass[3 * row + i] / 255);
  return { values: [...values].sort((a, b) => b[1] - a[1]), mass, unit: state.head === null ? source.unit : "weight" };
}

function show(change) {
  Object.assign(state, change);
  const { values, mass, unit } = currentMap();
  const inText = values.filter(([piece]) => !isFrame(piece));
  light(values, inText);
  drawOverview(inText);
  drawGrid();
  drawPath();

  const number = (value) => (value >= 0.01 || !value ? `${Number(value.toPrecision(2))}` : value.toExponential(0));
  const rest = Math.max(0, 1 - mass[0] - mass[1] - mass[2]);
  const parts = [["Sink", mass[0]], ["Template", mass[1]], ["Text", mass[2]], ["Reply so far", rest < 0.005 ? 0 : rest]];
  $("mass").replaceChildren(...parts.map(([name, share]) => barRow("div", {}, name, share, number(share))));
  const strongest = inText.slice(0, 5).map(([piece, value]) => {
    return barRow("button", { onclick: () => reveal(piece) }, nameOf(piece), value / inText[0][1], number(value));
  });
  $("strongest").replaceChildren(...strongest);
  $("unit").textContent = `by ${unit}, for “${nameOf(nPrompt + state.step)}”`;
  spans.slice(nPrompt).forEach((span, step) => (span.ariaSelected = step === state.step));
  buttons.forEach((button, index) => (button.ariaPressed = state.head === null && index === state.source));
  $("reply").classList.toggle("held", state.held);
  $("reply").setAttribute("aria-activedescendant", `step-${state.step}`);
  const best = inText.find(([piece]) => piece < nPrompt);
  if (best) reveal(best[0]);
}

function light(values, inText) {
  for (const span of state.lit) {
    span.style.background = "";
    span.classList.remove("strong");
  }
  state.lit = [];
  const highest = inText[0]?.[1] ?? 1;
  for (const [piece, value] of values) {
    const level = Math.min(value / highest, 1);
    if (level < 0.02) break;
    spans[piece].style.background = isFrame(piece) ? `rgb(93 104 120 / ${0.2 * level})` : `rgb(255 160 40 / ${level})`;
    state.lit.push(spans[piece]);
  }
  if (inText.length) spans[inText[0][0]].classList.add("strong");
}

function drawOverview(inText) {
  const canvas = $("overview");
  const pen = canvas.getContext("2d");
  canvas.hidden = $("prompt").scrollHeight <= $("prompt").clientHeight;
  pen.clearRect(0, 0, canvas.width, canvas.height);
  for (const [piece, value] of inText) {
    pen.fillStyle = `rgb(230 120 10 / ${(value / inText[0][1]) ** 2})`;
    if (piece < nPrompt) pen.fillRect(0, (piece / nPrompt) * (canvas.height - 3), canvas.width, 3);
  }
}

function drawGrid() {
  const first = 3 * state.step * cells.length + Number($("colouring").value);
  cells.forEach((cell, head) => {
    cell.style.background = `rgb(31 78 150 / ${0.05 + (0.95 * headMass[first + 3 * head]) / 255})`;
    cell.classList.toggle("chosen", head === state.head);
  });
  $("head-name").textContent = state.head === null ? "" : headName(state.head);
}

function drawPath() {
  const hops = data.paths[state.step].map(([from, to, layer, head]) => {
    const how = layer === null ? "was written next" : `by head ${layer}-${head}`;
    return make("li", {}, `${nameOf(from)} → ${nameOf(to)} `, make("span", { className: "muted" }, how));
  });
  $("path-panel").hidden = state.head !== null || data.sources[state.source].unit === "weight";
  $("path").replaceChildren(...hops);
  const leftOut = `which leave out ${(100 * data.leftOut[state.step]).toFixed(0)}% of the rollout`;
  $("left-out").textContent = `${hops.length ? "Among" : "None moves in"} each head's strongest keys, ${leftOut}.`;
}

function barRow(tag, properties, name, share, label) {
  const bar = make("span", { className: "bar" }, make("span", { style: `width: ${100 * share}%` }));
  return make(tag, { className: "row", ...properties }, make("span", {}, name), bar, make("span", {}, label));
}

function reveal(piece) {
  const pane = $("prompt");
  const top = spans[piece].offsetTop;
  const isVisible = top >= pane.scrollTop && top < pane.scrollTop + pane.clientHeight - 30;
  if (piece < nPrompt && !isVisible) pane.scrollTop = top - pane.clientHeight / 2;
}

function onKeys(element, moves, move) {
  element.onkeydown = (event) => {
    if (!(event.key in moves)) return;
    event.preventDefault();
    move(moves[event.key]);
  };
}

for (const span of spans.slice(0, nPrompt)) $("prompt").append(span);
spans.slice(nPrompt).forEach((span, step) => {
  Object.assign(span, { id: `step-${step}`, role: "option" });
  span.onpointerenter = () => state.held || show({ step });
  span.onclick = () => show({ step, held: !(state.held && state.step === step) });
  $("reply").append(span);
});
cells.forEach((cell, head) => (cell.onclick = () => show({ head })));
for (const [layer, head] of data.retrievalHeads) cells[layer * nHeads + head].classList.add("retrieval");
$("grid").style.gridTemplateRows = `repeat(${nHeads}, auto)`;
$("grid").append(...cells);
$("sources").append(...buttons);
$("colouring").onchange = drawGrid;
$("overview").onclick = (event) => reveal(clamp(Math.floor((event.offsetY / event.target.clientHeight) * nPrompt), nPrompt));
onKeys($("reply"), { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }, (by) => {
  show({ step: clamp(state.step + by, data.reply.length) });
});
onKeys($("grid"), { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }, ([across, down]) => {
  const layer = clamp(Math.floor(state.head / nHeads) + across, nLayers);
  show({ head: state.head === null ? 0 : layer * nHeads + clamp((state.head % nHeads) + down, nHeads) });
});
show({});
