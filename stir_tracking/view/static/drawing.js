// Draws the image and its marks. Each status has a distinct shape as well as a colour.

import { STATUS_COLOURS, getMarks } from "./marks.js";
import { state, watchState } from "./state.js";
import { $, createPolyline, resetCanvas } from "./utils.js";
import { getViewport } from "./viewport.js";

const MAX_NAMED_MARK_COUNT = 40; // with more marks, only regions and the selection show their names
const MAX_SMOOTHED_SCALE = 8;
const OUTLINE_DASHES = { predicted: [7, 5], lost: [2, 5] };
const POINT_DASHES = { predicted: [7, 3], lost: [2, 4] };
const SHADOW_COLOUR = "#000000c0";
const EDIT_COLOUR = "#ffffff";

function strokeWithShadow(context, path, colour, lineWidth = 1.5, dashes = []) {
  context.setLineDash(dashes);
  context.lineJoin = "round";
  Object.assign(context, { strokeStyle: SHADOW_COLOUR, lineWidth: lineWidth + 2 }).stroke(path);
  Object.assign(context, { strokeStyle: colour, lineWidth }).stroke(path);
  context.setLineDash([]);
}

function drawName(context, name, [x, y], colour) {
  Object.assign(context, { strokeStyle: SHADOW_COLOUR, lineWidth: 3, fillStyle: colour });
  context.strokeText(name, x + 12, y - 10);
  context.fillText(name, x + 12, y - 10);
}

function createSquare([x, y], radius) {
  const side = 2 * radius;
  return new Path2D(`M${x - radius},${y - radius}h${side}v${side}h${-side}Z`);
}

function createCross([x, y], radius) {
  const side = 2 * radius;
  return new Path2D(`M${x - radius},${y - radius}l${side},${side}m0,${-side}l${-side},${side}`);
}

function createCircle([x, y], radius) {
  const path = new Path2D();
  path.arc(x, y, radius, 0, 2 * Math.PI);
  return path;
}

export function drawCrosshair(context, [x, y]) {
  strokeWithShadow(context, new Path2D(`M${x - 18},${y}h13m10,0h13M${x},${y - 18}v13m0,10v13`), EDIT_COLOUR);
}

function drawPoint(context, { id, status }, position) {
  // The Label tool draws no filled discs, so that the tissue under a point stays visible.
  if (status === "measured" && state.tool !== "label") {
    strokeWithShadow(context, createCircle(position, 2.5), STATUS_COLOURS.measured, 5);
  } else {
    const createShape = { hidden: createCross, moved: createSquare, confirmed: createSquare }[status] ?? createCircle;
    strokeWithShadow(context, createShape(position, 6.5), STATUS_COLOURS[status], 2, POINT_DASHES[status]);
  }
  if (id === state.selectedId) strokeWithShadow(context, createCircle(position, 12), EDIT_COLOUR, 1);
}

function drawRegion(context, { id, status, isQueryFrame }, positions) {
  const isSelected = id === state.selectedId;
  const outline = createPolyline(positions);
  outline.closePath();
  context.fillStyle = STATUS_COLOURS[status] + (isSelected ? "28" : "10");
  context.fill(outline);
  strokeWithShadow(context, outline, STATUS_COLOURS[status], isSelected ? 2.5 : 1.5, OUTLINE_DASHES[status]);
  if (!isQueryFrame) return;
  for (const [index, position] of positions.entries()) {
    const radius = isSelected && index === state.selectedCornerIndex ? 6 : 3;
    strokeWithShadow(context, createSquare(position, radius), EDIT_COLOUR);
  }
}

function drawDistances(context, toCanvas, pixelsById) {
  for (const { id, ends } of state.annotations.distances) {
    const pixels = ends.map((endpointId) => pixelsById.get(endpointId));
    if (!pixels.every(Boolean)) continue;
    strokeWithShadow(context, createPolyline(pixels.map(toCanvas)), EDIT_COLOUR, id === state.selectedId ? 2.5 : 1);
  }
}

/** Draws an unfinished outline or distance, extended to the pointer. */
function drawDrafts(context, toCanvas, pixelsById) {
  const { annotations, displayed, pointerPixel, firstEndpointId, tool } = state;
  if (annotations.draft?.frame === displayed.frame) {
    const positions = annotations.draft.corners.map(toCanvas);
    const vertices = pointerPixel && tool === "region" ? [...positions, toCanvas(pointerPixel)] : positions;
    strokeWithShadow(context, createPolyline(vertices), EDIT_COLOUR);
    for (const [index, position] of positions.entries()) {
      strokeWithShadow(context, createSquare(position, index === 0 ? 6 : 3), EDIT_COLOUR);
    }
  }
  const firstEndpoint = pixelsById.get(firstEndpointId);
  if (pointerPixel && firstEndpoint) {
    strokeWithShadow(context, createPolyline([firstEndpoint, pointerPixel].map(toCanvas)), EDIT_COLOUR);
  }
}

function drawFrame() {
  const context = resetCanvas($("#image"));
  if (!state.displayed) return;
  const { scale, toCanvas } = getViewport();
  const [width, height] = state.recording.size;
  context.imageSmoothingEnabled = scale < MAX_SMOOTHED_SCALE;
  context.drawImage(state.displayed.image, ...toCanvas([-0.5, -0.5]), width * scale, height * scale);

  const isLabelling = state.tool === "label";
  const marks = getMarks().filter((mark) => mark.pixel ?? (mark.corners && !isLabelling));
  const pixelsById = new Map(marks.map((mark) => [mark.id, mark.pixel]));
  if (!isLabelling) drawDistances(context, toCanvas, pixelsById);
  for (const mark of marks) {
    const positions = (mark.corners ?? [mark.pixel]).map(toCanvas);
    if (mark.corners) drawRegion(context, mark, positions);
    else drawPoint(context, mark, positions[0]);
    if (mark.id === state.selectedId || mark.corners || marks.length <= MAX_NAMED_MARK_COUNT) {
      drawName(context, mark.name, positions[0], STATUS_COLOURS[mark.status]);
    }
  }
  drawDrafts(context, toCanvas, pixelsById);
  if (state.hasCrosshair) drawCrosshair(context, toCanvas(state.pointerPixel));
}

export function initializeDrawing() {
  const selectionFields = ["tool", "selectedId", "selectedCornerIndex", "firstEndpointId"];
  const pointerFields = ["drag", "pointerPixel", "hasCrosshair"];
  watchState(["displayed", "annotations", "view", "resizeCount", ...selectionFields, ...pointerFields], drawFrame);
}
