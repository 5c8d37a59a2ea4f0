// Pointer input on the image: the mouse, or a crosshair that the arrow keys move.

import { getItem } from "./annotations.js";
import { getMark } from "./marks.js";
import { isFrameReady, state, updateState, watchState } from "./state.js";
import { canMove, findToolHandle, getToolHint, handleClick, moveHandle, reportImmovableMark } from "./tools.js";
import { $, computeDistance, setText } from "./utils.js";
import { clampToImage, getViewport, isInImage, panIntoView, panTo, zoomAround } from "./viewport.js";

// In CSS pixels.
const DRAG_THRESHOLD = 4;
const FINE_DRAG_THRESHOLD = 1.5; // on a mark that is being corrected
const CROSSHAIR_STEP = 16;
const FINE_CROSSHAIR_STEP = 4; // and at most one image pixel

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const LEFT_BUTTON = 0;

const canvas = $("#image");
let gesture = null; // {startPixel, startPosition, button, handle, hasMoved} while a button is down
let annotationsAtLastClick = null;
let clickedPixel = null; // pointerup has the subpixel coordinates, and the subsequent click event has the click count

const getSelectedPixel = () => getMark(state.selectedId)?.pixel;
const getEventPosition = (event) => [event.offsetX, event.offsetY];
const getEventPixel = (event) => getViewport().toImage(getEventPosition(event));

export function zoomBy(factor) {
  const anchorPixel = state.hasCrosshair ? state.pointerPixel : getSelectedPixel();
  zoomAround(anchorPixel ?? getViewport().centre, factor);
}

export function showCrosshair() {
  canvas.focus();
  const pixel = getSelectedPixel() ?? state.pointerPixel ?? getViewport().centre;
  updateState({ hasCrosshair: true, pointerPixel: clampToImage(pixel.map(Math.round)) });
}

function onPointerDown(event) {
  const pixel = getEventPixel(event);
  const handle = event.button === LEFT_BUTTON && isFrameReady() && !state.isPlaying && findToolHandle(pixel);
  clickedPixel = null;
  gesture = {
    startPixel: pixel,
    startPosition: getEventPosition(event),
    button: event.button,
    handle: handle && canMove(handle.mark) ? handle : null,
    hasMoved: false,
  };
  canvas.setPointerCapture(event.pointerId);
  updateState({ hasCrosshair: false });
}

/** A drag moves the handle that it started on, or else pans the view. */
function onPointerMove(event) {
  const pixel = getEventPixel(event);
  if (!state.hasCrosshair) updateState({ pointerPixel: pixel });
  if (!gesture) return;
  const { handle, startPixel, startPosition } = gesture;
  const isCorrection = handle && (state.tool === "label" || handle.mark.id === state.selectedId);
  const threshold = isCorrection ? FINE_DRAG_THRESHOLD : DRAG_THRESHOLD;
  const isDragStart = !gesture.hasMoved && computeDistance(getEventPosition(event), startPosition) > threshold;
  gesture.hasMoved ||= isDragStart;
  const displacement = pixel.map((value, axis) => value - startPixel[axis]);
  if (!handle) {
    if (isDragStart && gesture.button === LEFT_BUTTON && isFrameReady()) reportImmovableMark(startPixel);
    if (gesture.hasMoved) panTo(getViewport().centre.map((value, axis) => value - displacement[axis]));
  } else if (isDragStart || state.drag) {
    const { mark, cornerIndex } = handle;
    // A label moves to the pointer, so a click that exceeds the drag threshold still labels the clicked pixel.
    const target = state.tool === "label" ? pixel : handle.pixel.map((value, axis) => value + displacement[axis]);
    const drag = { id: mark.id, cornerIndex, pixel: clampToImage(target) };
    updateState({ selectedId: mark.id, selectedCornerIndex: cornerIndex, drag });
  }
}

function endGesture() {
  gesture = null;
  updateState({ drag: null });
}

function onPointerUp(event) {
  const { drag } = state;
  if (drag && getItem(drag.id)) moveHandle(drag.id, drag.cornerIndex, drag.pixel);
  else if (event.button === LEFT_BUTTON && gesture && !gesture.hasMoved) clickedPixel = gesture.startPixel;
  endGesture();
}

function onClick(event) {
  // The first click of a double click may have selected a point, which the second must not label.
  const isRepeatedClick = state.tool === "label" && event.detail > 1 && state.annotations === annotationsAtLastClick;
  if (clickedPixel && !isRepeatedClick) {
    annotationsAtLastClick = state.annotations;
    handleClick(clickedPixel);
  }
  clickedPixel = null;
}

function onKeyDown(event) {
  if (!state.hasCrosshair || event.ctrlKey || event.altKey || event.metaKey) return;
  if (event.key in ARROW_DIRECTIONS) {
    event.preventDefault();
    const { scale } = getViewport();
    const step = event.shiftKey ? Math.min(1, FINE_CROSSHAIR_STEP / scale) : Math.ceil(CROSSHAIR_STEP / scale);
    const pixel = state.pointerPixel.map((value, axis) => value + step * ARROW_DIRECTIONS[event.key][axis]);
    updateState({ pointerPixel: clampToImage(pixel) });
    panIntoView(state.pointerPixel);
  } else if (event.key === "Enter") {
    event.preventDefault();
    if (!event.repeat) handleClick(state.pointerPixel, { isKeyboard: true });
  }
}

function onWheel(event) {
  event.preventDefault();
  const sensitivity = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 0.002 : 0.05;
  zoomAround(getEventPixel(event), Math.exp(-event.deltaY * sensitivity));
}

function renderCoordinates() {
  const pixel = state.pointerPixel;
  setText($("#coordinates"), pixel && isInImage(pixel) ? pixel.map((value) => value.toFixed(1)).join(", ") : "");
}

export function initializePointer() {
  Object.assign(canvas, {
    onpointerdown: onPointerDown,
    onpointermove: onPointerMove,
    onpointerup: onPointerUp,
    onpointercancel: endGesture,
    onpointerleave: () => {
      if (!state.hasCrosshair) updateState({ pointerPixel: null });
    },
    onclick: onClick,
    onwheel: onWheel,
    onkeydown: onKeyDown,
    onkeyup: (event) => {
      if (event.key === "Tab") showCrosshair();
    },
    onblur: () => updateState({ hasCrosshair: false }),
  });
  const observer = new ResizeObserver(() => updateState({ resizeCount: state.resizeCount + 1 }));
  observer.observe(canvas);
  observer.observe($("#chart"));
  watchState(["view", "resizeCount"], () => setText($("#zoom"), `${Math.round(100 * getViewport().scale)}%`));
  watchState(["tool", "annotations", "firstEndpointId"], () => setText($("#hint"), getToolHint()));
  watchState(["pointerPixel"], renderCoordinates);
  // The crosshair moves to the selected point, so that a correction starts from its current position.
  watchState(["selectedId", "displayed"], () => {
    if (!state.hasCrosshair || state.tool !== "label") return;
    updateState({ pointerPixel: getSelectedPixel() ?? state.pointerPixel });
  });
}
