// The list of points, regions and distances, with their status on the displayed frame.

import {
  formatLabelCount,
  getItem,
  getItemName,
  getItems,
  removeItem,
  renameItem,
  restorePoints,
} from "./annotations.js";
import { STATUS_COLOURS, getMarks } from "./marks.js";
import { goToFrame } from "./player.js";
import { state, updateState, watchState } from "./state.js";
import { selectItem } from "./tools.js";
import { $, createElement, formatCount, setText } from "./utils.js";

const MAX_NAME_LENGTH = 40;
const rowsById = new Map(); // a row is reused while its item exists, so it keeps the keyboard focus

function createRow({ id, ends }) {
  const nameInput = createElement("input", { maxLength: MAX_NAME_LENGTH, ariaLabel: "Name" });
  nameInput.onchange = () => {
    renameItem(id, nameInput.value);
    nameInput.value = getItemName(getItem(id));
  };
  const removeButton = createElement("button", { className: "muted", onclick: () => removeItem(id) }, "×");
  const statusCell = createElement("span", { className: "status", title: "State and depth on this frame" });
  const frameButton = createElement("button", {
    className: "muted",
    title: "Go to the frame that it was added on",
    hidden: Boolean(ends),
    onclick: () => goToFrame(getItem(id).frame),
  });
  const errorCell = createElement("p", { className: "error" });
  const element = createElement("li", {}, nameInput, removeButton, statusCell, frameButton, errorCell);
  element.onclick = () => {
    if (getItem(id)) selectItem(id); // the click may have removed the item
  };
  element.addEventListener("focusin", () => selectItem(id));
  return { element, nameInput, removeButton, statusCell, frameButton, errorCell };
}

function renderRows() {
  const list = $("#list");
  const items = getItems();
  const ids = new Set(items.map((item) => item.id));
  for (const [id, { element }] of rowsById) {
    if (ids.has(id)) continue;
    if (element.contains(document.activeElement)) $("#image").focus();
    element.remove();
    rowsById.delete(id);
  }
  for (const [index, item] of items.entries()) {
    if (!rowsById.has(item.id)) {
      rowsById.set(item.id, createRow(item));
      list.insertBefore(rowsById.get(item.id).element, list.children[index] ?? null);
    }
    const { nameInput, frameButton, removeButton } = rowsById.get(item.id);
    const name = getItemName(item);
    // An unrelated change must not interrupt typing.
    if (nameInput.title !== name) Object.assign(nameInput, { value: name, title: name });
    setText(frameButton, `frame ${item.frame}`);
    removeButton.title = `Remove ${name}`;
    removeButton.ariaLabel = removeButton.title;
  }
}

function createRemovedPointRow(point) {
  const restorePoint = () => {
    restorePoints([point]);
    updateState({ selectedId: point.id });
  };
  const description = createElement("span", {}, `${point.name}, frame ${point.frame}, ${formatLabelCount([point])}`);
  return createElement("li", {}, description, createElement("button", { onclick: restorePoint }, "Restore"));
}

function renderRemovedPoints() {
  const points = state.annotations.removed_points;
  $("#removed").hidden = !points.length;
  setText($("#removed summary"), `${formatCount(points.length, "removed point")} with labels`);
  $("#removed ul").replaceChildren(...points.map(createRemovedPointRow));
}

function renderStatuses() {
  for (const { id, status, depth } of getMarks()) {
    const { statusCell } = rowsById.get(id);
    setText(statusCell, [status, depth && `${(1000 * depth).toFixed(1)} mm`].filter(Boolean).join(", "));
    statusCell.style.color = STATUS_COLOURS[status] ?? "";
  }
}

function renderErrors() {
  for (const [id, { errorCell }] of rowsById) setText(errorCell, state.workspaceStatus.problems[id] ?? "");
}

/** Highlights the selected row, and scrolls only the list to it. */
function renderSelection() {
  for (const [id, { element }] of rowsById) element.ariaCurrent = String(id === state.selectedId);
  const rowBounds = rowsById.get(state.selectedId)?.element.getBoundingClientRect();
  if (!rowBounds) return;
  const list = $("#list");
  const listBounds = list.getBoundingClientRect();
  list.scrollTop += Math.min(rowBounds.top - listBounds.top, 0) + Math.max(rowBounds.bottom - listBounds.bottom, 0);
}

export function initializeList() {
  watchState(["annotations"], renderRows);
  watchState(["annotations"], renderRemovedPoints);
  watchState(["annotations", "displayed", "tool"], renderStatuses);
  watchState(["annotations", "workspaceStatus"], renderErrors);
  watchState(["annotations", "selectedId", "workspaceStatus", "resizeCount", "tool"], renderSelection);
}
