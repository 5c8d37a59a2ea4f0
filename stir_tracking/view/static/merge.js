// Three-way merge of annotations. It implements undo, concurrent editing in several windows, and crash recovery.

export const ITEM_LISTS = ["points", "regions", "distances"];
const SCALAR_FIELDS = ["start", "end", "backward", "label_rate", "draft"];

/** Deep equality of JSON values. Key order is ignored, because the server sorts keys. */
function isEqual(first, second) {
  if (first === second) return true;
  if (!first || !second || typeof first !== "object" || typeof second !== "object") return false;
  const keys = Object.keys(first);
  return keys.length === Object.keys(second).length && keys.every((key) => isEqual(first[key], second[key]));
}

const indexById = (items = []) => Object.fromEntries(items.map((item) => [item.id, item]));

export const countLabels = (annotations, id) => Object.keys(annotations.labels[id] ?? {}).length;

/** Yields `prefix` followed by 1, 2, ..., skipping the names of `items`. */
export function* generateNames(prefix, items) {
  const usedNames = new Set(items.map((item) => item.name));
  for (let number = 1; ; number++) {
    if (!usedNames.has(prefix + number)) yield prefix + number;
  }
}

/** Returns `existingItems` followed by `addedItems`. An added item with a duplicate name is renamed. */
export function appendWithUniqueNames(existingItems, addedItems) {
  const items = [...existingItems];
  for (const item of addedItems) {
    const isDuplicate = item.name && items.some(({ name }) => name === item.name);
    const prefix = item.name?.replace(/\d+$/, "");
    items.push(isDuplicate ? { ...item, name: generateNames(prefix, [...items, ...addedItems]).next().value } : item);
  }
  return items;
}

/** Drops references to absent points. An absent one of `knownPoints` that has labels goes to `removed_points`. */
export function resolveReferences(annotations, knownPoints) {
  const pointsById = indexById(annotations.points);
  const hasLabels = ({ id }) => countLabels(annotations, id) > 0;
  const absentPoints = Object.values(indexById(knownPoints)).filter(({ id }) => !pointsById[id]);
  const removedPoints = absentPoints.filter(hasLabels);
  const labelledPoints = [...annotations.points, ...removedPoints].filter(hasLabels);
  return {
    ...annotations,
    removed_points: removedPoints,
    distances: annotations.distances.filter(({ ends }) => ends.every((id) => pointsById[id])),
    labels: Object.fromEntries(labelledPoints.map(({ id }) => [id, annotations.labels[id]])),
  };
}

/**
 * Applies the difference between `base` and `changed` to `current`, and returns {annotations, conflictCount}.
 * Where both changed a value, that of `current` is kept.
 */
export function mergeAnnotations(base, changed, current) {
  if (base === current) return { annotations: changed, conflictCount: 0 };
  if (base === changed) return { annotations: current, conflictCount: 0 };
  const versions = [base, changed, current];
  let conflictCount = 0;
  const mergeValue = (baseValue, changedValue, currentValue) => {
    if (isEqual(baseValue, currentValue)) return changedValue;
    if (!isEqual(baseValue, changedValue) && !isEqual(changedValue, currentValue)) conflictCount++;
    return currentValue;
  };
  const mergeObjects = (objects, mergeEntry = mergeValue) => {
    const keys = new Set(objects.toReversed().flatMap((object) => Object.keys(object ?? {})));
    const entries = [...keys].map((key) => [key, mergeEntry(...objects.map((object) => object?.[key]))]);
    return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  };
  const mergeList = (list) => {
    const [baseItems, changedItems, currentItems] = versions.map((version) => indexById(version[list]));
    const items = mergeObjects([baseItems, changedItems, currentItems]);
    // A point that one version removed is kept if the other version has changed its labels.
    for (const id of Object.keys(baseItems)) {
      const item = changedItems[id] ?? currentItems[id];
      if (items[id] || !item) continue;
      const retainingVersion = changedItems[id] ? changed : current;
      if (countLabels(retainingVersion, id) && !isEqual(retainingVersion.labels[id], base.labels[id])) items[id] = item;
    }
    const existingItems = current[list].map(({ id }) => items[id]);
    const addedItems = changed[list].filter(({ id }) => !currentItems[id]).map(({ id }) => items[id]);
    return appendWithUniqueNames(existingItems.filter(Boolean), addedItems.filter(Boolean));
  };

  const labelVersions = versions.map(({ labels }) => labels);
  const annotations = { labels: mergeObjects(labelVersions, (...labelsByFrame) => mergeObjects(labelsByFrame)) };
  for (const field of SCALAR_FIELDS) annotations[field] = mergeValue(...versions.map((version) => version[field]));
  for (const list of ITEM_LISTS) annotations[list] = mergeList(list);
  const knownPoints = versions.flatMap((version) => [...(version.removed_points ?? []), ...version.points]);
  return { annotations: resolveReferences(annotations, knownPoints), conflictCount };
}
