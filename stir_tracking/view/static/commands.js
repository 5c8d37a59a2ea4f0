// The command table. It defines each command's keys, help text, action and precondition.
// A button refers to a command by its `data-command` attribute.

import {
  canCloseOutline,
  canRedo,
  canUndo,
  closeOutline,
  countItemLabels,
  getItem,
  getItems,
  getLabel,
  redoEdit,
  removeAllItems,
  removeItem,
  restorePoints,
  undoEdit,
} from "./annotations.js";
import * as labelling from "./labelling.js";
import { goToFrame, stepFrames, togglePlayback } from "./player.js";
import { showCrosshair, zoomBy } from "./pointer.js";
import { showMessage, state, updateState, watchState } from "./state.js";
import { addGrid, cancelTask, isTaskRunning, startTask } from "./tasks.js";
import { handleEscape, moveSelectionToPointer, selectAdjacentItem, selectTool } from "./tools.js";
import { $, createElement } from "./utils.js";

const ZOOM_FACTOR = 1.5;
const SELECT_ELEMENT_KEYS = ["Space", "Left", "Right", "Home", "End", "PageUp", "PageDown"];

const stepSeconds = (seconds) => stepFrames(seconds * Math.ceil(state.recording.rate));
const removeSelection = () => (isLabelling() ? runCommand("clearLabel") : removeItem(state.selectedId));
const isLabelling = () => state.tool === "label";
const hasSelection = () => getItem(state.selectedId);
const canLabel = () => isLabelling() && !state.drag && labelling.canLabel(state.selectedId);
const canClearLabel = () => canLabel() && getLabel(state.selectedId, state.requestedFrame);
const canConfirmAll = () => isLabelling() && labelling.getConfirmableMarks().length;
const canDrawFigures = () => state.result && !isTaskRunning();
const canSaveClips = () =>
  (countItemLabels(state.annotations.points) || state.workspaceStatus.are_clips_outdated) && !isTaskRunning();

const defineCommand = (keys, description, run, isEnabled = () => true) => ({ keys, description, run, isEnabled });
const defineButton = (run, isEnabled) => defineCommand([], "", run, isEnabled);
const defineTool = (key, tool) => defineCommand([key], `The ${tool} tool`, () => selectTool(tool));
const defineLabelCommand = (key, description, run, isEnabled = isLabelling) =>
  defineCommand([key], `Label: ${description}`, run, isEnabled);

const COMMANDS = {
  point: defineTool("P", "point"),
  region: defineTool("R", "region"),
  distance: defineTool("D", "distance"),
  label: defineTool("L", "label"),
  showCrosshair: defineCommand(["K"], "Crosshair: arrows move it, finely with Shift, and Enter clicks", showCrosshair),
  moveSelection: defineCommand(["M"], "Move the selected point or corner to the crosshair", moveSelectionToPointer),
  closeOutline: defineCommand(["O"], "Close the outline", closeOutline, canCloseOutline),
  addGrid: defineCommand(["G"], "Add a grid", addGrid),
  selectPrevious: defineCommand(["["], "Select the previous item", () => selectAdjacentItem(-1)),
  selectNext: defineCommand(["]"], "Select the next item", () => selectAdjacentItem(1)),
  remove: defineCommand(["Delete", "Backspace"], "Remove it; in labelling, its label", removeSelection, hasSelection),
  removeAll: defineButton(removeAllItems, () => getItems().length),
  restoreAll: defineButton(() => restorePoints(state.annotations.removed_points)),
  escape: defineCommand(["Escape"], "Discard the outline, or deselect", handleEscape),
  undo: defineCommand(["Ctrl+Z"], "Undo", undoEdit, canUndo),
  redo: defineCommand(["Ctrl+Shift+Z", "Ctrl+Y"], "Redo", redoEdit, canRedo),
  zoomIn: defineCommand(["+", "="], "Zoom in", () => zoomBy(ZOOM_FACTOR)),
  zoomOut: defineCommand(["-"], "Zoom out", () => zoomBy(1 / ZOOM_FACTOR)),
  fitImage: defineCommand(["0"], "Fit the image", () => updateState({ view: null })),
  play: defineCommand(["Space"], "Play or pause", togglePlayback),
  previousFrame: defineCommand(["Left", ","], "Previous frame", () => stepFrames(-1)),
  nextFrame: defineCommand(["Right", "."], "Next frame", () => stepFrames(1)),
  previousSecond: defineCommand(["PageUp"], "One second back", () => stepSeconds(-1)),
  nextSecond: defineCommand(["PageDown"], "One second forward", () => stepSeconds(1)),
  firstFrame: defineCommand(["Home"], "First frame", () => goToFrame(0)),
  lastFrame: defineCommand(["End"], "Last frame", () => goToFrame(Infinity)),
  track: defineCommand(["T"], "Track", () => startTask("track"), () => !isTaskRunning()),
  cancel: defineCommand(["X"], "Cancel", cancelTask, isTaskRunning),
  drawFigures: defineButton(() => startTask("figures"), canDrawFigures),
  confirm: defineLabelCommand("C", "confirm the point", labelling.confirmSelectedPoint, canLabel),
  confirmAll: defineLabelCommand("A", "confirm all measured points", labelling.confirmMeasuredPoints, canConfirmAll),
  labelHidden: defineLabelCommand("H", "the point is hidden", labelling.labelSelectedAsHidden, canLabel),
  clearLabel: defineButton(labelling.clearSelectedLabel, canClearLabel),
  nextUnfinished: defineLabelCommand("N", "next frame to label", () => labelling.goToUnfinishedFrame(1)),
  previousUnfinished: defineLabelCommand("B", "previous frame to label", () => labelling.goToUnfinishedFrame(-1)),
  nextLabelled: defineLabelCommand(">", "next frame with a label", () => labelling.goToLabelledFrame(1)),
  previousLabelled: defineLabelCommand("<", "previous frame with a label", () => labelling.goToLabelledFrame(-1)),
  saveClips: defineLabelCommand("S", "save the labelled clip", () => startTask("clip"), canSaveClips),
  showHelp: defineCommand(["?"], "These keys", () => $("#help").showModal()),
};

// A held key or a double click repeats only these. Repeating others would label or remove unseen points.
const REPEATABLE_COMMANDS = new Set([
  "selectPrevious",
  "selectNext",
  "undo",
  "redo",
  "zoomIn",
  "zoomOut",
  "previousFrame",
  "nextFrame",
  "previousSecond",
  "nextSecond",
  "nextLabelled",
  "previousLabelled",
]);

async function runCommand(name) {
  try {
    if (COMMANDS[name].isEnabled()) await COMMANDS[name].run();
  } catch (error) {
    showMessage(error.message);
  }
}

/** Returns the key combination of `event`, as the command table spells it. */
function getKeyName(event) {
  const baseName = event.key === " " ? "Space" : event.key.replace("Arrow", "");
  const name = baseName.length === 1 ? baseName.toUpperCase() : baseName;
  if (event.getModifierState("AltGraph")) return name; // many layouts type [ with AltGr
  if (event.ctrlKey || event.metaKey) return `Ctrl+${event.shiftKey ? "Shift+" : ""}${name}`;
  return event.altKey ? "" : name;
}

function isHandledByControl(control, key) {
  if (control.matches("input:not([type=range], [type=checkbox])")) return true;
  if (control.matches("select")) return SELECT_ELEMENT_KEYS.includes(key);
  return key === "Space" && control.matches("button, summary, [type=checkbox]");
}

function onKeyDown(event) {
  const key = getKeyName(event);
  if (event.defaultPrevented || $("dialog[open]")) return;
  if (["Enter", "Escape"].includes(key) && event.target.matches("input")) return $("#image").focus();
  const commandName = Object.keys(COMMANDS).find((name) => COMMANDS[name].keys.includes(key));
  if (!commandName || isHandledByControl(event.target, key)) return;
  event.preventDefault();
  if (!event.repeat || REPEATABLE_COMMANDS.has(commandName)) runCommand(commandName);
}

export function initializeCommands() {
  const buttons = [...document.querySelectorAll("[data-command]")];
  for (const button of buttons) {
    const name = button.dataset.command;
    const { keys, description } = COMMANDS[name];
    if (keys.length) button.title = `${description} (${keys[0]})`;
    button.hidden = false;
    button.toggleAttribute("data-repeatable", REPEATABLE_COMMANDS.has(name));
    button.onclick = () => runCommand(name);
  }
  for (const { keys, description } of Object.values(COMMANDS)) {
    if (!keys.length) continue;
    $("#help dl").append(createElement("dt", {}, keys.join(" or ")), createElement("dd", {}, description));
  }
  addEventListener("keydown", onKeyDown);
  const editingFields = ["annotations", "tool", "selectedId", "drag"];
  const playbackFields = ["displayed", "requestedFrame", "isPlaying"];
  watchState([...editingFields, ...playbackFields, "task", "result", "workspaceStatus"], () => {
    for (const button of buttons) {
      button.ariaDisabled = String(!COMMANDS[button.dataset.command].isEnabled());
      if (button.closest(".group")) button.ariaPressed = String(button.dataset.command === state.tool);
    }
    $("[data-command=closeOutline]").hidden = !state.annotations.draft;
  });
}
