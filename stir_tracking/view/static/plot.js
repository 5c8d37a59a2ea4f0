// The time series plot under the image. Each curve has a band of two standard deviations, and is dotted where its
// value is not measured. A curve is {key, frames, seconds, values, sigmas, measured}, with null for a missing value.

import { getItemName, getItems } from "./annotations.js";
import { PRECONDITION_FAILED, fetchJson, getRecordingUrl } from "./api.js";
import { getResultKeys } from "./marks.js";
import { getFrameAtTime, getFrameTime, goToFrame } from "./player.js";
import { showMessage, state, watchState } from "./state.js";
import { $, clamp, createElement, createPolyline, findFloorIndex, resetCanvas, setText } from "./utils.js";

const PALETTE = ["#7cc4ff", "#ffb35c", "#7fe3a4", "#ff8ae6", "#f3ea6f", "#b9a2ff", "#ff9a90", "#6fe3e0"];
const GRID_COLOUR = "#2b323d";
const TICK_COLOUR = "#a5afbd";
const MARGIN = { left: 58, right: 14, top: 6, bottom: 22 }; // CSS pixels

const quantitySelect = $("#quantity");
const canvas = $("#chart canvas");
let curves = [];
let requestCount = 0;
let requestedUrl = null;
let namesByKey = new Map(); // the items' current names, by result key

const getPlotWidth = () => canvas.clientWidth - MARGIN.left - MARGIN.right;
const getCurveColour = (index) => PALETTE[index % PALETTE.length];

/** Returns [start, end] in seconds, at least one frame period apart. */
function getTimeRange() {
  const start = getFrameTime(state.result.first);
  return [start, Math.max(getFrameTime(state.result.last), start + 1 / state.recording.rate)];
}

/** Covers the measured values and their median band. Predicted values are excluded, as they may be outliers. */
function computeValueRange() {
  let minimum = Infinity;
  let maximum = -Infinity;
  for (const { values, sigmas, measured } of curves) {
    const indices = [...values.keys()].filter((index) => values[index] !== null && measured[index]);
    const sortedSigmas = indices.map((index) => sigmas[index]).sort((first, second) => first - second);
    const bandRadius = 2 * (sortedSigmas[Math.ceil(sortedSigmas.length / 2)] ?? 0);
    for (const index of indices) {
      minimum = Math.min(minimum, values[index] - bandRadius);
      maximum = Math.max(maximum, values[index] + bandRadius);
    }
  }
  const padding = 0.08 * (maximum - minimum) || 1;
  return minimum <= maximum ? [minimum - padding, maximum + padding] : [0, 1];
}

/** Returns the multiples of a step of 1, 2 or 5 times a power of ten. */
function computeTicks(minimum, maximum, maxCount) {
  const minStep = (maximum - minimum) / Math.max(maxCount, 2);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep);
  const firstIndex = Math.ceil(minimum / step);
  const length = Math.floor(maximum / step) - firstIndex + 1;
  return Array.from({ length }, (_, index) => Number(((firstIndex + index) * step).toPrecision(10)));
}

/** Returns the runs of consecutive indices below `length` that satisfy `predicate`. */
function findSegments(length, predicate) {
  const segments = [];
  for (let index = 0; index < length; index++) {
    if (!predicate(index)) continue;
    if (segments.at(-1)?.at(-1) === index - 1) segments.at(-1).push(index);
    else segments.push([index]);
  }
  return segments;
}

function drawCurve(context, { seconds, values, sigmas, measured }, colour, toX, toY) {
  const getPositions = (indices, sigmaCount = 0) =>
    indices.map((index) => [toX(seconds[index]), toY(values[index] + sigmaCount * sigmas[index])]);
  Object.assign(context, { strokeStyle: colour, fillStyle: `${colour}30`, lineWidth: 1.5, lineJoin: "round" });
  context.setLineDash([2, 4]);
  for (const indices of findSegments(values.length, (index) => values[index] !== null)) {
    context.fill(createPolyline([...getPositions(indices, 2), ...getPositions(indices.toReversed(), -2)]));
    context.stroke(createPolyline(getPositions(indices)));
  }
  context.setLineDash([]);
  for (const indices of findSegments(values.length, (index) => values[index] !== null && measured[index])) {
    context.stroke(createPolyline(getPositions(indices)));
  }
}

function drawChart() {
  const context = resetCanvas(canvas);
  const [start, end] = getTimeRange();
  const [minimum, maximum] = computeValueRange();
  const width = getPlotWidth();
  const height = canvas.clientHeight - MARGIN.top - MARGIN.bottom;
  const toX = (seconds) => MARGIN.left + (width * (seconds - start)) / (end - start);
  const toY = (value) => MARGIN.top + (height * (maximum - value)) / (maximum - minimum);
  const drawGridLine = (...rectangle) => Object.assign(context, { fillStyle: GRID_COLOUR }).fillRect(...rectangle);
  const drawTickLabel = (text, x, y, textAlign) =>
    Object.assign(context, { fillStyle: TICK_COLOUR, textAlign }).fillText(text, x, y);
  for (const value of computeTicks(minimum, maximum, height / 22)) {
    drawGridLine(MARGIN.left, toY(value), width, 1);
    drawTickLabel(value, MARGIN.left - 6, toY(value) + 4, "right");
  }
  for (const seconds of computeTicks(start, end, width / 80)) {
    drawGridLine(toX(seconds), MARGIN.top, 1, height);
    drawTickLabel(`${seconds} s`, toX(seconds), MARGIN.top + height + 15, "center");
  }
  context.save();
  context.clip(new Path2D(`M${MARGIN.left},${MARGIN.top}h${width}v${height}h${-width}Z`));
  curves.forEach((curve, index) => drawCurve(context, curve, getCurveColour(index), toX, toY));
  context.restore();
}

function formatCurveValue({ frames, values, sigmas, measured }, frame) {
  const index = findFloorIndex(frames, frame);
  if (frames[index] !== frame || values[index] === null) return "–";
  const decimalCount = clamp(1 - Math.floor(Math.log10(sigmas[index] || 0.1)), 0, 4);
  const uncertainty = sigmas[index] ? ` ± ${sigmas[index].toFixed(decimalCount)}` : "";
  return `${values[index].toFixed(decimalCount)}${uncertainty}${measured[index] ? "" : " (not measured)"}`;
}

function renderCursorAndLegend() {
  if (!state.result || !state.displayed) return;
  const { frame } = state.displayed;
  const [start, end] = getTimeRange();
  const fraction = clamp((getFrameTime(frame) - start) / (end - start), 0, 1);
  $("#cursor").style.left = `${MARGIN.left + getPlotWidth() * fraction}px`;
  const entries = curves.map((curve, index) => {
    const text = `${namesByKey.get(curve.key)}: ${formatCurveValue(curve, frame)}`;
    const entry = createElement("span", { hidden: !namesByKey.has(curve.key) }, text);
    entry.style.color = getCurveColour(index);
    return entry;
  });
  $("#legend").replaceChildren(...entries);
}

function renderPlot() {
  if (!$("#plot").hidden) drawChart();
  renderCursorAndLegend();
}

function renderQuantityOptions() {
  const quantities = state.result?.quantities ?? [];
  const selectedTitle = quantitySelect.selectedOptions[0]?.text;
  const options = quantities.map(({ title }, index) => new Option(title, index, false, title === selectedTitle));
  quantitySelect.replaceChildren(...options);
  $("#plot").hidden = !quantities.length;
}

/** If the selected item has no curve for the current quantity, switches to one for which it has. */
function loadCurvesForSelection() {
  const selectedKey = getResultKeys().get(state.selectedId);
  const hasCurve = (quantity) => quantity?.keys.includes(selectedKey);
  const quantities = state.result?.quantities ?? [];
  if (!hasCurve(quantities[quantitySelect.value]) && quantities.some(hasCurve)) {
    quantitySelect.value = quantities.findIndex(hasCurve);
  }
  loadCurves();
}

/** Items that were removed or moved since the run have no entry, and are not plotted. */
function updateCurveNames() {
  const resultKeys = getResultKeys();
  namesByKey = new Map(getItems().map((item) => [resultKeys.get(item.id), getItemName(item)]));
}

async function loadCurves() {
  const quantity = state.result?.quantities[quantitySelect.value];
  if (!quantity) return;
  const selectedKey = getResultKeys().get(state.selectedId);
  const availableKeys = quantity.keys.filter((key) => namesByKey.has(key));
  const keys = availableKeys.includes(selectedKey) ? [selectedKey] : availableKeys.slice(0, PALETTE.length);
  const isSubset = keys.length < availableKeys.length;
  setText($("#curve-count"), isSubset ? `${keys.length} of ${availableKeys.length} curves` : "");
  const query = new URLSearchParams([["revision", state.result.revision], ...keys.map((key) => ["key", key])]);
  const url = getRecordingUrl(`result/curves/${quantitySelect.value}?${query}`);
  if (url === requestedUrl) return renderCursorAndLegend();
  requestedUrl = url;
  requestCount += 1;
  const requestNumber = requestCount;
  const loadedCurves = await fetchJson(url).catch((error) => {
    requestedUrl = null;
    if (error.status !== PRECONDITION_FAILED) showMessage(error.message); // else the next poll loads the new result
  });
  if (requestNumber !== requestCount || !loadedCurves) return;
  curves = loadedCurves.map((curve) => ({ ...curve, seconds: curve.frames.map(getFrameTime) }));
  canvas.ariaLabel = `${quantity.title} against time`;
  renderPlot();
}

function seekToPointer(event) {
  if (event.buttons !== 1) return;
  const [start, end] = getTimeRange();
  const fraction = clamp((event.offsetX - MARGIN.left) / getPlotWidth(), 0, 1);
  goToFrame(getFrameAtTime(start + (end - start) * fraction));
}

export function initializePlot() {
  quantitySelect.onchange = loadCurves;
  canvas.onpointerdown = seekToPointer;
  canvas.onpointermove = seekToPointer;
  watchState(["result"], renderQuantityOptions);
  watchState(["result", "annotations"], updateCurveNames);
  watchState(["result", "selectedId"], loadCurvesForSelection);
  watchState(["annotations"], loadCurves);
  watchState(["resizeCount"], renderPlot);
  watchState(["displayed"], renderCursorAndLegend);
}
