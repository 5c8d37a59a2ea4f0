// The timeline and its controls: slider, frame stepping and playback.
// A `frame` is a frame number. Numbers may have gaps, so they differ from indices into `recording.numbers`.

import { isFrameReady, state, updateState, watchState } from "./state.js";
import { $, clamp, findFloorIndex, setText } from "./utils.js";

// If frames load slowly, playback slows down instead of seeking ever further ahead.
const MAX_SKIP_SECONDS = 0.15;

let lastPlaybackFrame;
let animationId;

const getFrameIndex = (frame) => findFloorIndex(state.recording.numbers, frame);
const getFrameAtIndex = (index) => state.recording.numbers[clamp(index, 0, state.recording.numbers.length - 1)];
export const getRelativeFrame = (frame, offset) => getFrameAtIndex(getFrameIndex(frame) + offset);
export const getFrameTime = (frame) => state.recording.seconds[getFrameIndex(frame)];
export const getFrameAtTime = (seconds) => getFrameAtIndex(findFloorIndex(state.recording.seconds, seconds));

/** Stops playback, and requests the last frame at or before `frame`. */
export function goToFrame(frame) {
  updateState({ requestedFrame: getFrameAtIndex(getFrameIndex(frame)), isPlaying: false, drag: null });
}

export const stepFrames = (offset) => goToFrame(getRelativeFrame(state.requestedFrame, offset));
export const pausePlayback = () => goToFrame(state.displayed?.frame ?? state.requestedFrame);

/** Playback stops at the last tracked frame, and restarts from the first. After that range it runs to the end. */
export function togglePlayback() {
  if (state.isPlaying) return pausePlayback();
  const { result, recording, requestedFrame: frame } = state;
  const isInResult = result && (frame < result.last || (frame === result.last && result.first < result.last));
  const { first, last } = isInResult ? result : { first: recording.numbers[0], last: recording.numbers.at(-1) };
  lastPlaybackFrame = last;
  if (first < last || frame < last) updateState({ isPlaying: true, requestedFrame: frame === last ? first : frame });
}

/** `seconds` is the playback position at the animation timestamp `previousTimeMs`. */
function schedulePlaybackStep(seconds, previousTimeMs) {
  animationId = requestAnimationFrame((timeMs) => {
    const elapsedSeconds = (timeMs - (previousTimeMs ?? timeMs)) / 1000;
    const maxSeconds = getFrameTime(getRelativeFrame(state.requestedFrame, 1)) + MAX_SKIP_SECONDS;
    const nextSeconds = Math.min(seconds + elapsedSeconds * $("#speed").value, maxSeconds);
    const frame = Math.min(getFrameAtTime(nextSeconds), lastPlaybackFrame);
    if (frame > state.requestedFrame && (isFrameReady() || state.message)) {
      updateState({ requestedFrame: frame, isPlaying: frame < lastPlaybackFrame });
    }
    schedulePlaybackStep(nextSeconds, timeMs);
  });
}

/** Formats as M:SS.ss. */
function formatTime(seconds) {
  const centiseconds = Math.round(seconds * 100);
  const minutes = Math.floor(centiseconds / 6000);
  return `${minutes}:${((centiseconds % 6000) / 100).toFixed(2).padStart(5, "0")}`;
}

export function initializePlayer() {
  const slider = $("#slider");
  const frameInput = $("#frame");
  slider.max = state.recording.numbers.length - 1;
  slider.oninput = () => goToFrame(getFrameAtIndex(slider.valueAsNumber));
  frameInput.max = state.recording.numbers.at(-1);
  frameInput.onchange = () => {
    if (frameInput.value) goToFrame(frameInput.valueAsNumber);
    frameInput.value = state.requestedFrame;
  };
  watchState(["requestedFrame"], () => {
    const timeText = formatTime(getFrameTime(state.requestedFrame));
    slider.value = getFrameIndex(state.requestedFrame);
    slider.ariaValueText = `${timeText}, frame ${state.requestedFrame}`;
    frameInput.value = state.requestedFrame;
    setText($("#time"), `${timeText} / ${formatTime(state.recording.seconds.at(-1))}`);
  });
  watchState(["requestedFrame", "displayed"], () => {
    const { displayed } = state;
    $("#image").dataset.frame = displayed?.frame ?? "";
    $("#image").ariaBusy = String(!isFrameReady());
    $("#seeking").hidden = !displayed || displayed.frame === state.requestedFrame || state.isPlaying;
    setText($("#seeking"), `Showing frame ${displayed?.frame}`);
  });
  watchState(["isPlaying"], () => {
    setText($("#play"), state.isPlaying ? "Pause" : "Play");
    cancelAnimationFrame(animationId);
    if (state.isPlaying) schedulePlaybackStep(getFrameTime(state.requestedFrame));
  });
}
