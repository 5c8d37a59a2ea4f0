// Loads the last run's result, and combines it with the annotations into marks.
// A mark is a point or a region as it appears on the displayed frame.

import { getLabel } from "./annotations.js";
import { PRECONDITION_FAILED, fetchJson, getRecordingUrl } from "./api.js";
import { state, updateState } from "./state.js";
import { computeDistance, memoizeAsync } from "./utils.js";

const CHUNK_FRAME_COUNT = 50;
const CHUNK_CACHE_SIZE = 40;

export const STATUS_COLOURS = {
  chosen: "#ffffff", // on its query frame, and not tracked yet
  measured: "#3cff78",
  predicted: "#ffe128",
  lost: "#6ebeff",
  moved: "#4ff6ff",
  confirmed: "#4ff6ff",
  hidden: "#4ff6ff",
};

let fetchChunk;

export async function loadResult() {
  const { result } = await fetchJson(getRecordingUrl("outcome"));
  if (result?.revision === state.result?.revision) return;
  fetchChunk = memoizeAsync(CHUNK_CACHE_SIZE, (firstFrame) => {
    const lastFrame = firstFrame + CHUNK_FRAME_COUNT - 1;
    return fetchJson(getRecordingUrl(`result/frames/${firstFrame}-${lastFrame}?revision=${result.revision}`));
  });
  updateState({ result, displayed: state.displayed && { ...state.displayed, tracks: {} } });
}

/** Returns {result, tracks}. `tracks` maps a result key to a point's {at, status, depth} or {corners, status}. */
export async function fetchTracks(frame) {
  const { result } = state;
  try {
    const chunk = result && (await fetchChunk(frame - (frame % CHUNK_FRAME_COUNT)));
    return { result, tracks: chunk?.[frame] ?? {} };
  } catch (error) {
    if (error.status !== PRECONDITION_FAILED) throw error;
    await loadResult();
    return fetchTracks(frame);
  }
}

/** Maps each annotation's id to the key of the tracked item that has the same query frame and pixels. */
export function getResultKeys() {
  const { points, regions, distances } = state.annotations;
  const serializeQuery = (item, endpointKeys) => JSON.stringify([item.frame, item.at, item.corners, endpointKeys]);
  const trackedItems = state.result?.chosen ?? [];
  const keysByQuery = new Map(trackedItems.map((item) => [serializeQuery(item, item.ends), item.key]));
  const keysById = new Map([...points, ...regions].map((item) => [item.id, keysByQuery.get(serializeQuery(item))]));
  for (const distance of distances) {
    const endpointKeys = distance.ends.map((id) => keysById.get(id));
    keysById.set(distance.id, keysByQuery.get(serializeQuery(distance, endpointKeys)));
  }
  return keysById;
}

/**
 * Returns {id, name, isQueryFrame, status, depth, pixel, corners} for each point and region. `status` is a key of
 * STATUS_COLOURS or undefined. A point has `pixel` and a region has `corners` only if its position here is known.
 */
export function getMarks() {
  const { annotations, displayed, drag, tool } = state;
  if (!displayed) return [];
  const resultKeys = getResultKeys();
  return [...annotations.points, ...annotations.regions].map((item) => {
    const { at: pixel, corners, status, depth } = displayed.tracks[resultKeys.get(item.id)] ?? {};
    const isQueryFrame = item.frame === displayed.frame;
    const mark = { id: item.id, name: item.name, isQueryFrame, status, depth, pixel, corners };
    if (isQueryFrame) Object.assign(mark, { pixel: item.at, corners: item.corners, status: status ?? "chosen" });
    const label = tool === "label" && getLabel(item.id, displayed.frame);
    if (label) Object.assign(mark, { pixel: label.at ?? mark.pixel, status: label.how, depth: null });
    if (drag?.id === item.id) {
      if (item.at) mark.pixel = drag.pixel;
      else mark.corners = item.corners.with(drag.cornerIndex, drag.pixel);
    }
    return mark;
  });
}

export const getMark = (id) => getMarks().find((mark) => mark.id === id);

/**
 * Returns the eligible handle nearest to `pixel` within `radius` image pixels, if any.
 * A handle is a point or a region's corner: {mark, cornerIndex, pixel}, where a point's `cornerIndex` is null.
 */
export function findNearestHandle(pixel, radius, isEligible) {
  const handles = getMarks().flatMap((mark) => {
    if (mark.pixel) return [{ mark, cornerIndex: null, pixel: mark.pixel }];
    return (mark.corners ?? []).map((corner, cornerIndex) => ({ mark, cornerIndex, pixel: corner }));
  });
  const getDistance = (handle) => computeDistance(handle.pixel, pixel);
  const candidates = handles.filter((handle) => getDistance(handle) <= radius && isEligible(handle));
  return candidates.sort((first, second) => getDistance(first) - getDistance(second))[0];
}
