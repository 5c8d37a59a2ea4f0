// Edits of the annotations, with undo. Each edit creates a new object that reuses the unchanged parts.
// An item is a point {id, name, frame, at}, a region {id, name, frame, corners} or a distance {id, name?, ends}.

import { askConfirmation } from "./controls.js";
import {
  ITEM_LISTS,
  appendWithUniqueNames,
  countLabels,
  generateNames,
  mergeAnnotations,
  resolveReferences,
} from "./merge.js";
import { showMessage, state, updateState } from "./state.js";
import { formatCount } from "./utils.js";

const MAX_UNDO_COUNT = 500;
const undoStack = []; // of {before, after, frame}
const redoStack = [];

export function editAnnotations(changes) {
  const before = state.annotations;
  const after = resolveReferences({ ...before, ...changes }, [...before.removed_points, ...before.points]);
  undoStack.push({ before, after, frame: state.requestedFrame });
  undoStack.splice(0, undoStack.length - MAX_UNDO_COUNT);
  redoStack.length = 0;
  updateState({ annotations: after, message: "" });
}

/** Reverts only the last edit of `sourceStack`, so later changes from other windows stay. Goes to the edit's frame. */
function revertEdit(sourceStack, targetStack) {
  if (!sourceStack.length) return;
  const { before, after, frame } = sourceStack.pop();
  const { annotations, conflictCount } = mergeAnnotations(after, before, state.annotations);
  targetStack.push({ before: state.annotations, after: annotations, frame });
  updateState({
    annotations,
    requestedFrame: frame,
    isPlaying: false,
    drag: null,
    selectedCornerIndex: null,
    firstEndpointId: null,
  });
  showMessage(conflictCount ? "Later changes from another window are kept." : "");
}

export const undoEdit = () => revertEdit(undoStack, redoStack);
export const redoEdit = () => revertEdit(redoStack, undoStack);
export const canUndo = () => undoStack.length > 0;
export const canRedo = () => redoStack.length > 0;

export const getItems = () => ITEM_LISTS.flatMap((list) => state.annotations[list]);
export const getItem = (id) => getItems().find((item) => item.id === id);
export const getItemName = (item) => item.name ?? item.ends.map((id) => getItem(id).name).join(" to ");
export const getLabel = (id, frame) => state.annotations.labels[id]?.[frame];
export const countItemLabels = (items) => items.reduce((sum, { id }) => sum + countLabels(state.annotations, id), 0);
export const formatLabelCount = (items) => formatCount(countItemLabels(items), "label");

// An id contains a dash, so it is never an integer key, which an object would reorder.
const createId = () => crypto.randomUUID().slice(0, 13);
const updateItem = (items, id, changes) => items.map((item) => (item.id === id ? { ...item, ...changes } : item));
const omitKey = (object, omittedKey) =>
  Object.fromEntries(Object.entries(object).filter(([key]) => key !== String(omittedKey)));
const mapItemLists = (transform) =>
  Object.fromEntries(ITEM_LISTS.map((list) => [list, transform(state.annotations[list])]));

/** Returns the new points. */
export function addPoints(pixels, frame) {
  const names = generateNames("P", state.annotations.points);
  const points = pixels.map((pixel) => ({ id: createId(), name: names.next().value, frame, at: pixel }));
  editAnnotations({ points: [...state.annotations.points, ...points] });
  updateState({ selectedId: points.length === 1 ? points[0].id : null });
  return points;
}

/** The moved point gets a new id, because labels from any window refer to the old position. */
export async function movePoint(id, pixel) {
  const point = getItem(id);
  const question = `Move ${point.name}? It has ${formatLabelCount([point])} for its old position, which it will lose.`;
  if (countItemLabels([point]) && !(await askConfirmation(question, "Move"))) return;
  const newId = createId();
  const replaceId = (endpointId) => (endpointId === id ? newId : endpointId);
  editAnnotations({
    points: updateItem(state.annotations.points, id, { id: newId, at: pixel }),
    distances: state.annotations.distances.map((distance) => ({ ...distance, ends: distance.ends.map(replaceId) })),
  });
  updateState({ selectedId: newId });
}

export function addCorner(pixel, frame) {
  editAnnotations({ draft: { frame, corners: [...(state.annotations.draft?.corners ?? []), pixel] } });
}

export const canCloseOutline = () => state.annotations.draft?.corners.length >= 3;

export function closeOutline() {
  const { draft, regions } = state.annotations;
  const region = { id: createId(), name: generateNames("R", regions).next().value, ...draft };
  editAnnotations({ regions: [...regions, region], draft: null });
  updateState({ selectedId: region.id, selectedCornerIndex: null });
}

export function moveCorner(id, cornerIndex, pixel) {
  const corners = getItem(id).corners.with(cornerIndex, pixel);
  editAnnotations({ regions: updateItem(state.annotations.regions, id, { corners }) });
}

/** Selects the distance between the two points, and adds it unless it exists. */
export function addDistance(endpointIds) {
  const { distances } = state.annotations;
  const existingDistance = distances.find(({ ends }) => endpointIds.every((id) => ends.includes(id)));
  const distance = existingDistance ?? { id: createId(), ends: endpointIds };
  if (!existingDistance) editAnnotations({ distances: [...distances, distance] });
  updateState({ selectedId: distance.id, firstEndpointId: null });
}

/** A distance with an empty name is named after its endpoints. */
export function renameItem(id, text) {
  const name = text.trim().replace(/\s+/g, " "); // as a points file stores it
  const applyName = (item) => (item.ends && !name ? omitKey(item, "name") : { ...item, name });
  editAnnotations(mapItemLists((items) => items.map((item) => (item.id === id ? applyName(item) : item))));
}

function removeItems(removedItems, otherChanges = {}) {
  const removedIds = new Set(removedItems.map(({ id }) => id));
  editAnnotations({ ...mapItemLists((items) => items.filter(({ id }) => !removedIds.has(id))), ...otherChanges });
}

export async function removeItem(id) {
  const item = getItem(id);
  const question = `Remove ${getItemName(item)} and its ${formatLabelCount([item])}?`;
  if (!countItemLabels([item]) || (await askConfirmation(question, "Remove"))) removeItems([item]);
}

export async function removeAllItems() {
  const items = getItems();
  const hasLabels = countItemLabels(items) > 0;
  const question = `Remove everything in the list${hasLabels ? `, with ${formatLabelCount(items)}` : ""}?`;
  const needsConfirmation = hasLabels || state.annotations.regions.length > 0;
  if (!needsConfirmation || (await askConfirmation(question, "Remove all"))) removeItems(items, { draft: null });
}

/** Removes those of `points` that have no label, are not an endpoint of a distance and were not renamed. */
export function removeUnusedPoints(points) {
  const endpointIds = new Set(state.annotations.distances.flatMap((distance) => distance.ends));
  const isUnused = ({ id, name }) =>
    getItem(id)?.name === name && !endpointIds.has(id) && !countLabels(state.annotations, id);
  removeItems(points.filter(isUnused));
}

export function restorePoints(points) {
  editAnnotations({ points: appendWithUniqueNames(state.annotations.points, points) });
}

/** `entries` are pairs of a point's id and its label {at, how}. A null label clears the existing one. */
export function setLabels(frame, entries) {
  const labels = { ...state.annotations.labels };
  for (const [id, label] of entries) {
    labels[id] = label ? { ...labels[id], [frame]: label } : omitKey(labels[id] ?? {}, frame);
  }
  editAnnotations({ labels });
}
