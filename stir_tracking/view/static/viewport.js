// Zoom and pan. A `pixel` is in image coordinates, with pixel centres at integers; a `position` is in CSS pixels.

import { state, updateState } from "./state.js";
import { $, clamp } from "./utils.js";

const MAX_SCALE = 32;
const SCROLL_MARGIN = 20; // CSS pixels

const getCanvasSize = () => [$("#image").clientWidth, $("#image").clientHeight];

function getFittedView() {
  const imageSize = state.recording.size;
  const canvasSize = getCanvasSize();
  return {
    scale: Math.min(canvasSize[0] / imageSize[0], canvasSize[1] / imageSize[1]),
    centre: imageSize.map((length) => (length - 1) / 2),
  };
}

/** `scale` is in CSS pixels per image pixel, and `centre` is the image pixel at the centre of the canvas. */
export function getViewport() {
  const { scale, centre } = state.view ?? getFittedView();
  const canvasSize = getCanvasSize();
  return {
    scale,
    centre,
    toCanvas: (pixel) => pixel.map((value, axis) => (value - centre[axis]) * scale + canvasSize[axis] / 2),
    toImage: (position) => position.map((value, axis) => (value - canvasSize[axis] / 2) / scale + centre[axis]),
  };
}

export const isInImage = (pixel) =>
  pixel.every((value, axis) => value >= -0.5 && value <= state.recording.size[axis] - 0.5);

/** Also rounds to 0.01 pixels, which keeps a points file readable. */
export const clampToImage = (pixel) =>
  pixel.map((value, axis) => Number(clamp(value, 0, state.recording.size[axis] - 1).toFixed(2)));

/** Multiplies the scale by `factor`. `anchorPixel` keeps its position on the canvas. */
export function zoomAround(anchorPixel, factor) {
  const { scale, centre } = getViewport();
  const newScale = Math.min(scale * factor, MAX_SCALE);
  const newCentre = centre.map((value, axis) => anchorPixel[axis] + ((value - anchorPixel[axis]) * scale) / newScale);
  const isZoomedIn = newScale > getFittedView().scale * 1.001;
  updateState({ view: isZoomedIn ? { scale: newScale, centre: clampToImage(newCentre) } : null });
}

export function panTo(pixel) {
  if (state.view) updateState({ view: { ...state.view, centre: clampToImage(pixel) } });
}

export function panIntoView(pixel) {
  const canvasSize = getCanvasSize();
  const isInMargin = (value, axis) => value < SCROLL_MARGIN || value > canvasSize[axis] - SCROLL_MARGIN;
  if (getViewport().toCanvas(pixel).some(isInMargin)) panTo(pixel);
}
