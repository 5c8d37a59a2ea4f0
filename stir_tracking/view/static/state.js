// The application state. Values are replaced, never mutated, so watchers detect a change by identity.

export const state = {
  recording: null, // image size, frame numbers and timestamps
  annotations: null, // points, regions, distances, labels and the frame range, in the format of work.json
  workspaceStatus: null, // what the server derives from the saved annotations: errors, files, the command
  result: null, // metadata of the last run
  task: null, // status of the running or last server task
  requestedFrame: 0, // frame number
  displayed: null, // {frame, image, result, tracks}; lags behind `requestedFrame` while that loads
  isPlaying: false,
  tool: "point",
  selectedId: null, // id of a point, region or distance
  selectedCornerIndex: null, // in the selected region
  firstEndpointId: null, // of an unfinished distance
  drag: null, // {id, cornerIndex, pixel}
  pointerPixel: null, // in image coordinates
  hasCrosshair: false, // the arrow keys move the pointer
  view: null, // {scale, centre}, or null to fit the image
  resizeCount: 0,
  message: "",
};

const watchers = [];
let isNotificationPending = false;

/** Watchers are notified once, in a microtask, for all changes until then. */
export function updateState(changes) {
  Object.assign(state, changes);
  if (!isNotificationPending) queueMicrotask(notifyWatchers);
  isNotificationPending = true;
}

/** Calls `callback` once initially, and whenever one of the state's `fields` has changed. */
export function watchState(fields, callback) {
  watchers.push({ fields, callback, previousValues: null });
  updateState({});
}

function notifyWatchers() {
  isNotificationPending = false;
  for (const watcher of watchers) {
    const values = watcher.fields.map((field) => state[field]);
    if (watcher.previousValues?.every((value, index) => value === values[index])) continue;
    watcher.previousValues = values;
    watcher.callback();
  }
}

export const showMessage = (message) => updateState({ message });

/** Whether the requested frame is displayed with the current result. Until then, clicks must not annotate it. */
export const isFrameReady = () =>
  state.displayed?.frame === state.requestedFrame && state.displayed.result === state.result;
