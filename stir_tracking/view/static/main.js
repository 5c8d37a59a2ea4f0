// Entry point. Shows the open recording, or else the form that opens one.

import { fetchJson, getRecordingUrl, sendRequest } from "./api.js";
import { initializeCommands } from "./commands.js";
import { initializeControls } from "./controls.js";
import { initializeDrawing } from "./drawing.js";
import { initializeFrameLoading } from "./frames.js";
import { initializeLabelPanel } from "./labelling.js";
import { initializeList } from "./list.js";
import { goToFrame, initializePlayer } from "./player.js";
import { initializePlot } from "./plot.js";
import { initializePointer } from "./pointer.js";
import { initializeSaving } from "./saving.js";
import { showMessage, state, updateState, watchState } from "./state.js";
import { initializeTasks } from "./tasks.js";
import { $, setText } from "./utils.js";

const SESSION_FIELDS = ["requestedFrame", "tool", "view", "selectedId", "selectedCornerIndex", "firstEndpointId"];

function formatListingSummary({ folder: directory, recordings, is_cut: isTruncated }) {
  const hint = "Start stir view in the directory of your recordings, or pass that directory as its argument.";
  const summary = recordings.length ? `In ${directory}.` : `${directory} contains no recordings.`;
  if (isTruncated) return `${summary} The list is truncated. ${hint}`;
  return recordings.length ? summary : `${summary} ${hint}`;
}

async function showOpenForm() {
  const form = $("#open-form");
  const listing = await fetchJson("shelf");
  const { input, right, calibration, right_calibration: rightCalibration } = form.elements;
  const createOptions = (names) => names.map((name, index) => new Option(name, index));
  input.append(...createOptions(listing.recordings));
  input.selectedIndex = 0;
  right.append(new Option("None", ""), ...createOptions(listing.recordings));
  for (const select of [calibration, rightCalibration]) {
    select.append(new Option("None", ""), ...createOptions(listing.calibrations));
  }
  setText($("#listing-summary"), formatListingSummary(listing));

  form.onsubmit = async (event) => {
    event.preventDefault();
    const button = form.querySelector("button");
    setText(button, "Opening");
    try {
      await sendRequest("recordings", "POST", Object.fromEntries(new FormData(form)));
      location.replace(".");
    } catch (error) {
      setText(button, "Open");
      showMessage(error.message);
    }
  };
  form.hidden = false;
  input.focus();
}

/** Restores the frame, tool, zoom and selection after a reload. */
function initializeSession() {
  const storageKey = `session ${state.recording.key}`;
  updateState(JSON.parse(sessionStorage.getItem(storageKey)) ?? {});
  goToFrame(state.requestedFrame);
  watchState(SESSION_FIELDS, () => {
    const session = Object.fromEntries(SESSION_FIELDS.map((field) => [field, state[field]]));
    sessionStorage.setItem(storageKey, JSON.stringify(session));
  });
}

async function showRecording(recording) {
  updateState({ recording });
  document.title = `${recording.title} · stir view`;
  setText($("#title"), recording.title);
  $("#title").title = recording.path;
  setText($("#metadata"), recording.about);
  const savedAnnotations = await fetchJson(getRecordingUrl("work"));
  $("main").hidden = false;
  initializeSession();
  initializeSaving(savedAnnotations);
  initializeFrameLoading();
  initializePlayer();
  initializePointer();
  initializeDrawing();
  initializeLabelPanel();
  initializeList();
  initializePlot();
  initializeCommands();
  initializeTasks();
  $("#image").focus();
}

async function showPage() {
  const { recording, has_shelf: hasListing } = await fetchJson("recordings");
  if (!recording || (hasListing && location.search === "?choose")) return showOpenForm();
  $("#open-another").hidden = !hasListing;
  $("#open-another").onclick = () => location.assign("?choose");
  await showRecording(recording);
}

initializeControls();
showPage().catch((error) => showMessage(error.message));
