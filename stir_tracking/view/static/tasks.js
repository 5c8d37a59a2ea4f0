// Server tasks (tracking, figures, clips), and polling for changes that tasks and other windows have made.

import { addPoints, canCloseOutline, closeOutline, editAnnotations, removeUnusedPoints } from "./annotations.js";
import { fetchJson, getRecordingUrl, sendRequest } from "./api.js";
import { bindNumberInput } from "./controls.js";
import { loadResult } from "./marks.js";
import { goToFrame } from "./player.js";
import { isKnownRevision, reloadAnnotations, saveAnnotations } from "./saving.js";
import { showMessage, state, updateState, watchState } from "./state.js";
import { $, createElement, setText } from "./utils.js";

const BUSY_POLL_INTERVAL_MS = 200;
const IDLE_POLL_INTERVAL_MS = 1000;

let isStarting = false;
let lastFinishedTaskId;
let loadedResultRevision;
let automaticGrid = null; // {taskId, points}; removed unless that task succeeds
let lastPoll = Promise.resolve();

export const isTaskRunning = () => state.task?.state === "running";
export const cancelTask = () => sendRequest(getRecordingUrl("task"), "DELETE");

/** Adds the grid points that the requested frame does not have yet, and returns them. */
export async function addGrid() {
  const frame = state.requestedFrame;
  const gridPixels = await fetchJson(getRecordingUrl(`frames/${frame}/grid`));
  const existingPoints = state.annotations.points.filter((point) => point.frame === frame);
  const existingPixels = new Set(existingPoints.map((point) => String(point.at)));
  const newPixels = gridPixels.filter((pixel) => !existingPixels.has(String(pixel)));
  if (newPixels.length) return addPoints(newPixels, frame);
  showMessage(`Frame ${frame} already has a grid.`);
  return [];
}

/** Returns the current frame if the range has no start and continues after it, or else the range's first frame. */
function getGridFrame() {
  const { numbers } = state.recording;
  const { start, end } = state.annotations;
  if (start === null && state.requestedFrame < (end ?? numbers.at(-1))) return state.requestedFrame;
  return numbers.find((number) => number >= (start ?? 0)) ?? numbers.at(-1);
}

async function prepareTracking() {
  if (canCloseOutline()) closeOutline();
  if (state.annotations.points.length || state.annotations.regions.length) return;
  goToFrame(getGridFrame());
  automaticGrid = { points: await addGrid() };
}

function discardAutomaticGrid() {
  if (automaticGrid) removeUnusedPoints(automaticGrid.points);
  automaticGrid = null;
}

/** Saves the annotations and starts a task. `type` is "track", "figures" or "clip". */
export async function startTask(type) {
  isStarting = true;
  updateState({ task: { state: "running", text: "Starting" }, message: "" });
  try {
    if (type === "track") await prepareTracking();
    await saveAnnotations();
    const task = await fetchJson(getRecordingUrl("task"), "POST", { kind: type });
    if (automaticGrid) automaticGrid.taskId = task.id;
    await lastPoll; // its response may predate the task
  } catch (error) {
    updateState({ task: null });
    discardAutomaticGrid();
    throw error;
  } finally {
    isStarting = false;
  }
  await pollStatus();
}

async function fetchAndApplyStatus() {
  const { task, revision, result_revision: resultRevision } = await fetchJson(getRecordingUrl("status"));
  if (isStarting) return;
  const hasFinished = task && task.state !== "running" && task.id !== lastFinishedTaskId;
  if (hasFinished) {
    if (task.state !== "done" && task.id === automaticGrid?.taskId) discardAutomaticGrid();
    automaticGrid = null;
  }
  if (hasFinished || !isKnownRevision(revision)) await reloadAnnotations();
  if (resultRevision !== loadedResultRevision) {
    loadedResultRevision = resultRevision;
    await loadResult().catch((error) => showMessage(error.message));
  }
  if (hasFinished) lastFinishedTaskId = task.id;
  if (!isStarting && (hasFinished || task?.state === "running")) updateState({ task });
}

/** Polls run one at a time, so that an old status never replaces a newer one. */
function pollStatus() {
  lastPoll = lastPoll.then(fetchAndApplyStatus).catch((error) => {
    if (isTaskRunning() && !isStarting) updateState({ task: { state: "failed", text: error.message } });
  });
  return lastPoll;
}

async function runPollLoop() {
  await pollStatus();
  setTimeout(runPollLoop, isTaskRunning() ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
}

function renderTask() {
  const { task, workspaceStatus } = state;
  const progressBar = $("progress");
  const isOutdated = task?.kind === "clip" ? workspaceStatus.are_clips_outdated : workspaceStatus.is_outdated;
  if (!isTaskRunning() && $("#running").contains(document.activeElement)) $("#image").focus();
  $("#running").hidden = !isTaskRunning();
  $("#task-text").className = task?.state === "failed" ? "error" : "";
  setText($("#task-text"), task?.state === "done" && isOutdated ? "" : (task?.text ?? ""));
  if (task?.total) Object.assign(progressBar, { max: task.total, value: task.done });
  else progressBar.removeAttribute("value");
}

function createDownloadItem(path) {
  const href = getRecordingUrl(`files/${path.split("/").map(encodeURIComponent).join("/")}`);
  return createElement("li", {}, createElement("a", { href, download: "" }, path.replace(/^run\/(plots\/)?/, "")));
}

function renderWorkspaceStatus() {
  const status = state.workspaceStatus;
  const paths = status.files.filter((path) => !(status.are_clips_outdated && path.startsWith("clips/")));
  $("#downloads").hidden = !paths.length;
  $("#files").replaceChildren(...paths.map(createDownloadItem));
  $("#notes").replaceChildren(...status.notes.map((note) => createElement("li", {}, note)));
  $("#outdated").hidden = !status.is_outdated;
  $("#clips-outdated").hidden = !status.are_clips_outdated;
  setText($("#range-error"), status.range_error);
  setText($("#command"), status.command);
}

export function initializeTasks() {
  for (const field of ["start", "end"]) {
    const input = $(`#${field}`);
    input.max = state.recording.numbers.at(-1);
    bindNumberInput(input, field, editAnnotations);
  }
  $("#backward").onchange = (event) => editAnnotations({ backward: event.target.checked });
  watchState(["annotations"], () => {
    $("#backward").checked = state.annotations.backward;
  });
  watchState(["task", "workspaceStatus"], renderTask);
  watchState(["workspaceStatus"], renderWorkspaceStatus);
  runPollLoop();
}
