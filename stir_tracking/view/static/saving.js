// Synchronizes the annotations with the server. Unsent changes are kept in localStorage, in case the server is killed.

import { CONFLICT, fetchJson, getRecordingUrl } from "./api.js";
import { mergeAnnotations } from "./merge.js";
import { showMessage, state, updateState, watchState } from "./state.js";
import { $, formatCount, setText } from "./utils.js";

const RETRY_DELAY_MS = 1000;
const WINDOW_ID = crypto.randomUUID();
const NO_ITEMS = { points: [], regions: [], distances: [], labels: {} };

let serverAnnotations;
let serverRevision;
let pendingRevisions = []; // sent without a response, so the server may have any of them
let pendingAnnotations; // of the last pending revision
let isStale = false; // the server may have a revision from another window
let recoveredKeys = []; // localStorage keys of other windows' backups that are merged into state.annotations
let activeSync = null;
let retryTimer;

const getBackupPrefix = () => `unsaved ${state.recording.key}`;
const getKnownRevisions = () => [serverRevision, ...pendingRevisions];
const hasUnsavedChanges = () => state.annotations !== serverAnnotations;
const saveInBackground = () => saveAnnotations().catch(() => {}); // synchronize shows the error and retries

export const isKnownRevision = (revision) => getKnownRevisions().includes(revision);

/** Takes the response to GET work, and merges the backups in localStorage into it. */
export function initializeSaving({ work: annotations, revision, saved: workspaceStatus }) {
  setServerVersion(annotations, revision);
  updateState({ annotations, workspaceStatus });
  recoveredKeys = Object.keys(localStorage).filter((key) => key.startsWith(getBackupPrefix()));
  for (const key of recoveredKeys) {
    const backup = JSON.parse(localStorage.getItem(key));
    const base = backup.follows.includes(revision) ? annotations : (backup.base ?? { ...annotations, ...NO_ITEMS });
    applyMerge(base, { removed_points: [], ...backup.work }, state.annotations);
  }
  watchState(["annotations"], () => {
    if (hasUnsavedChanges() && $("#saving").className !== "error") showSaveStatus("Saving", "muted");
    updateBackup();
    saveInBackground();
  });
  addEventListener("beforeunload", (event) => {
    if (hasUnsavedChanges()) event.preventDefault();
  });
}

/** Resolves once the server has the current annotations. */
export async function saveAnnotations() {
  do {
    activeSync ??= synchronize().finally(() => {
      activeSync = null;
    });
    await activeSync;
  } while (isStale || hasUnsavedChanges());
}

/** Fetches the server's annotations and `state.workspaceStatus` again. */
export function reloadAnnotations() {
  isStale = true;
  return saveAnnotations();
}

function setServerVersion(annotations, revision) {
  serverAnnotations = annotations;
  serverRevision = revision;
  pendingRevisions = [];
}

function applyMerge(base, changed, current) {
  const { annotations, conflictCount } = mergeAnnotations(base, changed, current);
  updateState({ annotations });
  if (!conflictCount) return;
  showMessage(
    `Not applied: ${formatCount(conflictCount, "change")} in conflict with another window. ` +
      "Its version is shown: repeat your edit to replace it.",
  );
}

function updateBackup() {
  const backupKey = `${getBackupPrefix()} ${WINDOW_ID}`;
  if (!hasUnsavedChanges()) {
    for (const key of [backupKey, ...recoveredKeys.splice(0)]) localStorage.removeItem(key);
    return;
  }
  const backup = { base: serverAnnotations, work: state.annotations, follows: getKnownRevisions() };
  try {
    localStorage.setItem(backupKey, JSON.stringify(backup));
  } catch {
    // The quota is exceeded. The annotations are still sent, and the header reports it if that fails.
  }
}

function showSaveStatus(text, className) {
  setText($("#saving"), text);
  $("#saving").className = className;
}

async function pullAnnotations() {
  const { work: annotations, revision, saved: workspaceStatus } = await fetchJson(getRecordingUrl("work"));
  updateState({ workspaceStatus });
  isStale = false;
  if (isKnownRevision(revision)) return;
  applyMerge(serverAnnotations, state.annotations, annotations);
  setServerVersion(annotations, revision);
}

async function pushAnnotations() {
  const { annotations } = state;
  if (annotations !== pendingAnnotations || !pendingRevisions.length) {
    pendingRevisions.push(crypto.randomUUID());
    pendingAnnotations = annotations;
    updateBackup();
  }
  const revision = pendingRevisions.at(-1);
  const content = { work: annotations, revision, follows: getKnownRevisions() };
  updateState({ workspaceStatus: await fetchJson(getRecordingUrl("work"), "PUT", content) });
  setServerVersion(annotations, revision);
}

async function synchronize() {
  while (isStale || hasUnsavedChanges()) {
    try {
      await (isStale ? pullAnnotations() : pushAnnotations());
    } catch (error) {
      if (error.status === CONFLICT) {
        isStale = true;
        continue;
      }
      if (hasUnsavedChanges()) showSaveStatus(`Not saved yet. ${error.message}`, "error");
      clearTimeout(retryTimer);
      retryTimer = setTimeout(saveInBackground, RETRY_DELAY_MS);
      throw error;
    }
  }
  updateBackup();
  showSaveStatus("Saved", "muted");
}
