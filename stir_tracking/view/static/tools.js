// What a click or a drag on the image does with each tool, for both mouse and keyboard.

import {
  addCorner,
  addDistance,
  addPoints,
  canCloseOutline,
  closeOutline,
  editAnnotations,
  getItem,
  getItems,
  moveCorner,
  movePoint,
} from "./annotations.js";
import { canLabel, formatLabelError, labelAsMoved } from "./labelling.js";
import { findNearestHandle, getMark } from "./marks.js";
import { goToFrame, pausePlayback } from "./player.js";
import { isFrameReady, showMessage, state, updateState } from "./state.js";
import { computeDistance } from "./utils.js";
import { clampToImage, getViewport, isInImage, panIntoView } from "./viewport.js";

const HIT_RADIUS = 10; // CSS pixels
const MARK_RADIUS = 7; // CSS pixels

const isPointHandle = (handle) => handle.cornerIndex === null;
const isDrawingOutline = () => state.tool === "region" && Boolean(state.annotations.draft);

export function selectTool(tool) {
  updateState({ tool, firstEndpointId: null, message: "" });
  if (tool === "label" && !getItem(state.selectedId)?.at) updateState({ selectedId: state.annotations.points[0]?.id });
}

export function selectItem(id) {
  updateState({ selectedId: id, selectedCornerIndex: null });
  const pixel = getMark(id)?.pixel;
  if (pixel) panIntoView(pixel);
}

/** `direction` is 1 or -1. The selection wraps around. */
export function selectAdjacentItem(direction) {
  const items = state.tool === "label" ? state.annotations.points : getItems();
  if (!items.length) return;
  const selectedIndex = items.findIndex((item) => item.id === state.selectedId);
  const startIndex = direction < 0 ? Math.max(selectedIndex, 0) : selectedIndex;
  selectItem(items.at((startIndex + direction) % items.length).id);
}

/** Returns the current tool's handle at `pixel`. The Region tool ignores points, so an outline can pass near them. */
export function findToolHandle(pixel) {
  if (isDrawingOutline()) return undefined;
  const isEditableCorner = (handle) => !isPointHandle(handle) && handle.mark.isQueryFrame;
  const isEligible = state.tool === "region" ? isEditableCorner : isPointHandle;
  return findNearestHandle(pixel, HIT_RADIUS / getViewport().scale, isEligible);
}

function formatMoveError({ id, name, pixel, isQueryFrame }) {
  if (state.tool === "label" && pixel) return formatLabelError(id);
  const toolName = pixel ? "Point" : "Region";
  if (isQueryFrame) return state.isPlaying ? "Pause first." : `${name} is moved with the ${toolName} tool.`;
  const { frame } = getItem(id);
  const alternative = pixel && frame < state.requestedFrame ? " To correct it on this frame, use the Label tool." : "";
  return `${name} was added on frame ${frame}: move it there, with the ${toolName} tool.${alternative}`;
}

/** Explains a drag that starts on a mark and cannot move it. */
export function reportImmovableMark(pixel) {
  if (isDrawingOutline()) return;
  const isDrawn = (handle) => isPointHandle(handle) || state.tool !== "label";
  const handle = findNearestHandle(pixel, HIT_RADIUS / getViewport().scale, isDrawn);
  if (handle) showMessage(formatMoveError(handle.mark));
}

export function canMove(mark) {
  if (state.tool === "label") return canLabel(mark.id);
  return mark.isQueryFrame && state.tool === (mark.pixel ? "point" : "region");
}

/** Moves a point, its label or a region's corner to `pixel`. `cornerIndex` is null for a point. */
export function moveHandle(id, cornerIndex, pixel) {
  if (state.tool === "label") labelAsMoved(id, pixel);
  else if (cornerIndex === null) movePoint(id, clampToImage(pixel));
  else moveCorner(id, cornerIndex, clampToImage(pixel));
}

export function moveSelectionToPointer() {
  if (!isFrameReady()) return;
  const { pointerPixel, selectedCornerIndex } = state;
  const mark = getMark(state.selectedId);
  if (!pointerPixel || !isInImage(pointerPixel)) showMessage("Point at the image first, or press K for a crosshair.");
  else if (!mark || (mark.corners && selectedCornerIndex === null)) showMessage("Select a point or a corner first.");
  else if (!canMove(mark)) showMessage(formatMoveError(mark));
  else moveHandle(mark.id, mark.corners ? selectedCornerIndex : null, pointerPixel);
}

/** Adds a corner. A click on the first or the last corner closes the outline. */
function extendOutline(pixel) {
  const { draft } = state.annotations;
  if (draft && draft.frame !== state.requestedFrame) {
    goToFrame(draft.frame);
    return showMessage(`The outline was started on frame ${draft.frame}: finish it here, or press Escape.`);
  }
  const isHit = (corner) => computeDistance(corner, pixel) * getViewport().scale < HIT_RADIUS;
  const isOnEndCorner = draft && [draft.corners[0], draft.corners.at(-1)].some(isHit);
  if (!isOnEndCorner) addCorner(clampToImage(pixel), state.requestedFrame);
  else if (canCloseOutline()) closeOutline();
}

/** Takes the point of `handle`, or else a new point at `pixel`, as an endpoint of a distance. */
function addEndpoint(pixel, handle) {
  const id = handle?.mark.id ?? addPoints([clampToImage(pixel)], state.requestedFrame)[0].id;
  if (getItem(state.firstEndpointId) && state.firstEndpointId !== id) addDistance([state.firstEndpointId, id]);
  else updateState({ firstEndpointId: id, selectedId: id });
}

/** Labels the selected point at `pixel`. Only a mouse click inside another point's ring selects that point instead. */
function handleLabelClick(pixel, isKeyboard) {
  const hasSelection = canLabel(state.selectedId);
  const radius = (hasSelection ? MARK_RADIUS : HIT_RADIUS) / getViewport().scale;
  const mark = findNearestHandle(pixel, radius, isPointHandle)?.mark;
  if (mark && mark.id !== state.selectedId && !(isKeyboard && hasSelection)) updateState({ selectedId: mark.id });
  else if (hasSelection) labelAsMoved(state.selectedId, pixel);
  else showMessage(formatLabelError(state.selectedId));
}

export function handleClick(pixel, { isKeyboard = false } = {}) {
  if (state.isPlaying) return pausePlayback();
  if (!isFrameReady() || !isInImage(pixel)) return;
  if (state.tool === "label") return handleLabelClick(pixel, isKeyboard);
  const handle = findToolHandle(pixel);
  if (state.tool === "distance") addEndpoint(pixel, handle);
  else if (handle) updateState({ selectedId: handle.mark.id, selectedCornerIndex: handle.cornerIndex });
  else if (state.tool === "point") addPoints([clampToImage(pixel)], state.requestedFrame);
  else extendOutline(pixel);
}

export function handleEscape() {
  if (state.message) showMessage("");
  else if (state.drag || state.firstEndpointId) updateState({ drag: null, firstEndpointId: null });
  else if (state.annotations.draft) editAnnotations({ draft: null });
  else updateState({ selectedId: null, hasCrosshair: false });
}

export function getToolHint() {
  const { annotations, firstEndpointId, tool } = state;
  return {
    point: "Click to add a point, and drag it to move it. The wheel zooms, and K shows a keyboard crosshair.",
    region: annotations.draft ? "Click the next corner, or the first to close." : "Click the corners of an outline.",
    distance: firstEndpointId ? "Click the other endpoint." : "Click the two endpoints of a distance.",
    label: "Drag a point to its true position, or click there. A click inside another point's ring selects that point.",
  }[tool];
}
