// Loads and displays the requested frame. During a seek, the nearest frame in the server's cache is the preview.

import { BAD_REQUEST, fetchJson, getRecordingUrl, sendRequest } from "./api.js";
import { fetchTracks } from "./marks.js";
import { getRelativeFrame } from "./player.js";
import { isFrameReady, showMessage, state, updateState, watchState } from "./state.js";
import { memoizeAsync } from "./utils.js";

const SEEK_DEBOUNCE_MS = 80; // dragging the slider requests only previews
const JPEG_CACHE_SIZE = 100;

const fetchJpeg = memoizeAsync(JPEG_CACHE_SIZE, async (frame) => {
  const response = await sendRequest(getRecordingUrl(`frames/${frame}.jpg`));
  return response.blob();
});

export const loadImage = async (frame) => createImageBitmap(await fetchJpeg(frame));

const getDistanceFromDisplayed = (frame) => Math.abs(frame - (state.displayed?.frame ?? Infinity));
const isCloserThanDisplayed = (frame, target) => Math.abs(frame - target) < getDistanceFromDisplayed(target);

/** An image that arrives late is discarded, unless it is closer to the requested frame than the displayed one. */
async function displayFrame(frame) {
  try {
    let [image, trackData] = await Promise.all([loadImage(frame), fetchTracks(frame)]);
    while (trackData.result !== state.result) trackData = await fetchTracks(frame); // a new result has arrived
    if (frame !== state.requestedFrame && !isCloserThanDisplayed(frame, state.requestedFrame)) return image.close();
    state.displayed?.image.close();
    updateState({ displayed: { frame, image, ...trackData } });
  } catch (error) {
    if (frame !== state.requestedFrame) return;
    updateState({ isPlaying: state.isPlaying && error.status === BAD_REQUEST }); // playback skips a corrupt frame
    showMessage(error.message);
  }
}

/** Wraps `load` so that one call runs at a time. Of the frames submitted meanwhile, only the latest is loaded. */
function createLatestOnlyQueue(load) {
  let pendingFrame = null;
  let isRunning = false;
  return async (submittedFrame) => {
    pendingFrame = submittedFrame;
    if (isRunning) return;
    isRunning = true;
    while (pendingFrame !== null) {
      const frame = pendingFrame;
      pendingFrame = null;
      if (frame === state.requestedFrame) await load(frame);
    }
    isRunning = false;
  };
}

async function displayPreview(frame) {
  const nearest = await fetchJson(getRecordingUrl(`frames/${frame}/near`)).catch(() => null);
  if (nearest && isCloserThanDisplayed(nearest.frame, frame)) await displayFrame(nearest.frame);
}

/** Requests are sequential: one that arrived out of order would make the server's decoder seek to a keyframe. */
async function displayAndPrefetch(frame) {
  const prefetch = state.isPlaying && fetchJpeg(frame).then(() => fetchJpeg(getRelativeFrame(frame, 1)));
  await Promise.allSettled([displayFrame(frame), prefetch]);
}

export function initializeFrameLoading() {
  const requestExactFrame = createLatestOnlyQueue(displayAndPrefetch);
  const requestPreview = createLatestOnlyQueue(displayPreview);
  let debounceTimer;
  watchState(["requestedFrame", "result"], () => {
    const { requestedFrame: frame, isPlaying } = state;
    clearTimeout(debounceTimer);
    if (fetchJpeg.has(frame) && !isPlaying) return displayFrame(frame);
    if (isPlaying || getDistanceFromDisplayed(frame) <= 1) return requestExactFrame(frame);
    requestPreview(frame);
    debounceTimer = setTimeout(() => {
      if (!isFrameReady()) requestExactFrame(frame);
    }, SEEK_DEBOUNCE_MS);
  });
}
