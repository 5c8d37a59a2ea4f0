// The Label tool and its panel. A label is the user's statement about a point on a frame; a track is only a proposal.

import { editAnnotations, getItem, getLabel, setLabels } from "./annotations.js";
import { bindNumberInput } from "./controls.js";
import { drawCrosshair } from "./drawing.js";
import { loadImage } from "./frames.js";
import { getMark, getMarks } from "./marks.js";
import { goToFrame } from "./player.js";
import { isFrameReady, showMessage, state, updateState, watchState } from "./state.js";
import { $, formatCount, memoizeAsync, resetCanvas, setText } from "./utils.js";
import { clampToImage, getViewport, isInImage, panIntoView } from "./viewport.js";

const QUERY_IMAGE_CACHE_SIZE = 4;
const loadQueryImage = memoizeAsync(QUERY_IMAGE_CACHE_SIZE, loadImage);

/** A point can be labelled only after its query frame. */
const getActivePoints = (frame) => state.annotations.points.filter((point) => point.frame < frame);
const getUnlabelledPoints = (frame) => getActivePoints(frame).filter((point) => !getLabel(point.id, frame));

export const canLabel = (id) =>
  isFrameReady() && !state.isPlaying && getActivePoints(state.requestedFrame).some((point) => point.id === id);

/** Returns why the item `id` cannot be labelled on this frame. */
export function formatLabelError(id) {
  const point = getItem(id);
  if (!point?.at) {
    return state.annotations.points.length ? "Select a point first." : "Add points first, with the Point tool.";
  }
  if (state.isPlaying) return "Pause first.";
  return `${point.name} was added on frame ${point.frame}: label it on later frames.`;
}

function getLabelledFrames() {
  const { points, labels } = state.annotations;
  return new Set(points.flatMap(({ id }) => Object.keys(labels[id] ?? {}).map(Number)));
}

/** Returns the frames at the label rate, and any other frame that has a label. */
function getFramesToLabel() {
  const { recording, annotations } = state;
  const stride = Math.max(Math.round(recording.rate / annotations.label_rate), 1);
  const firstQueryFrame = Math.min(...annotations.points.map((point) => point.frame));
  const labelledFrames = getLabelledFrames();
  const isInRange = (frame) => frame > firstQueryFrame && frame <= (annotations.end ?? frame);
  const isSampled = (frame, index) => index % stride === 0 && isInRange(frame);
  return recording.numbers.filter((frame, index) => labelledFrames.has(frame) || isSampled(frame, index));
}

/** Goes to the nearest of `sortedFrames` in `direction` (1 or -1). Returns false if there is none. */
function goToNearestFrame(sortedFrames, direction) {
  const isInDirection = (frame) => Math.sign(frame - state.requestedFrame) === direction;
  const frame = direction > 0 ? sortedFrames.find(isInDirection) : sortedFrames.findLast(isInDirection);
  if (frame === undefined) return false;
  goToFrame(frame);
  const point = getUnlabelledPoints(frame)[0] ?? getActivePoints(frame)[0];
  updateState({ selectedId: point?.id, message: "" });
  return true;
}

const formatDirection = (direction) => (direction > 0 ? "later" : "earlier");

export function goToUnfinishedFrame(direction) {
  const frames = getFramesToLabel().filter((frame) => getUnlabelledPoints(frame).length);
  if (goToNearestFrame(frames, direction)) return;
  const remainder = frames.length ? `${formatCount(frames.length, "frame")} in all, from frame ${frames[0]}` : "none";
  showMessage(`No ${formatDirection(direction)} frame is left to label. Unfinished: ${remainder}.`);
}

export function goToLabelledFrame(direction) {
  const frames = [...getLabelledFrames()].sort((first, second) => first - second);
  if (!goToNearestFrame(frames, direction)) showMessage(`No ${formatDirection(direction)} frame has a label.`);
}

/** Moves only forward in the list, so a point that was skipped is not selected again. */
function selectNextUnlabelledPoint() {
  const points = getActivePoints(state.requestedFrame);
  const selectedIndex = points.findIndex(({ id }) => id === state.selectedId);
  const nextPoint = points.slice(Math.max(selectedIndex, 0)).find(({ id }) => !getLabel(id, state.requestedFrame));
  if (nextPoint) updateState({ selectedId: nextPoint.id });
}

const setLabel = (id, label) => setLabels(state.requestedFrame, [[id, label]]);
const createConfirmedLabel = (mark) => ({ at: clampToImage(mark.pixel), how: "confirmed" });
const isMarkInImage = (mark) => Boolean(mark.pixel) && isInImage(mark.pixel);

export const labelAsMoved = (id, pixel) => setLabel(id, { at: clampToImage(pixel), how: "moved" });
export const clearSelectedLabel = () => setLabel(state.selectedId, null);

export function labelSelectedAsHidden() {
  setLabel(state.selectedId, { at: null, how: "hidden" });
  selectNextUnlabelledPoint();
}

export function confirmSelectedPoint() {
  const mark = getMark(state.selectedId);
  if (!isMarkInImage(mark)) {
    return showMessage(`${mark.name} has no position in this image: click its position, or label it as hidden.`);
  }
  if (!getLabel(mark.id, state.requestedFrame)?.at) setLabel(mark.id, createConfirmedLabel(mark));
  selectNextUnlabelledPoint();
}

/** A predicted or lost point has to be checked individually. */
export const getConfirmableMarks = () =>
  getMarks().filter((mark) => mark.status === "measured" && isMarkInImage(mark) && canLabel(mark.id));

export function confirmMeasuredPoints() {
  const entries = getConfirmableMarks().map((mark) => [mark.id, createConfirmedLabel(mark)]);
  setLabels(state.requestedFrame, entries);
  selectNextUnlabelledPoint();
}

function renderProgress() {
  const frames = getFramesToLabel();
  const finishedCount = frames.filter((frame) => !getUnlabelledPoints(frame).length).length;
  const unlabelledCount = getUnlabelledPoints(state.requestedFrame).length;
  const frameStatus = frames.includes(state.requestedFrame) ? `Unchecked on this frame: ${unlabelledCount}.` : "";
  setText($("#label-status"), `${finishedCount} of ${frames.length} frames done.\n${frameStatus}`);
}

/** Draws the selected point on its query frame, for comparison. */
async function drawQueryPatch() {
  const canvas = $("#query-patch");
  const point = getItem(state.selectedId);
  canvas.hidden = !point?.at;
  const image = point?.at && (await loadQueryImage(point.frame).catch(() => null));
  if (!image || point !== getItem(state.selectedId)) return;
  const context = resetCanvas(canvas);
  const scale = Math.max(getViewport().scale, 1);
  const centre = [canvas.clientWidth / 2, canvas.clientHeight / 2];
  const topLeft = centre.map((value, axis) => value - (point.at[axis] + 0.5) * scale);
  context.drawImage(image, ...topLeft, image.width * scale, image.height * scale);
  drawCrosshair(context, centre);
  context.fillStyle = "#000000b0";
  context.fillRect(0, 0, canvas.clientWidth, 20);
  context.fillStyle = "#ffffff";
  context.fillText(`${point.name} as added on frame ${point.frame}`, 6, 14);
}

function panToSelectedPoint() {
  const pixel = getMark(state.selectedId)?.pixel;
  if (pixel && !state.drag) panIntoView(pixel);
}

export function initializeLabelPanel() {
  const watchWhileLabelling = (fields, callback) => watchState(fields, () => state.tool === "label" && callback());
  bindNumberInput($("#label-rate"), "label_rate", editAnnotations);
  watchState(["tool"], () => {
    $("#labelling").hidden = state.tool !== "label";
  });
  watchWhileLabelling(["tool", "annotations", "requestedFrame"], renderProgress);
  watchWhileLabelling(["tool", "annotations", "selectedId", "view"], drawQueryPatch);
  watchWhileLabelling(["selectedId", "displayed"], panToSelectedPoint);
}
