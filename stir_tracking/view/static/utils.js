// Helpers that do not depend on the application state: DOM, canvas, formatting, search and caching.

export const $ = (selector) => document.querySelector(selector);

/** String children are inserted as text, never as HTML. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Skips unchanged text, so that a screen reader does not repeat it and a text selection is preserved. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Returns the cleared 2D context of `canvas`, which draws in CSS pixels at the device resolution. */
export function resetCanvas(canvas) {
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
  context.font = "12px system-ui, sans-serif";
  return context;
}

export const createPolyline = (positions) => new Path2D(`M${positions.join("L")}`);

export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

export const computeDistance = (first, second) => Math.hypot(first[0] - second[0], first[1] - second[1]);

/** Returns the index of the last of `sortedValues` that is at most `value`, or 0 if there is none. */
export function findFloorIndex(sortedValues, value) {
  let low = 0;
  let high = sortedValues.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (sortedValues[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** Wraps the async function `load` in an LRU cache of `capacity` promises. A rejected promise is evicted. */
export function memoizeAsync(capacity, load) {
  const promises = new Map();
  const loadCached = (key) => {
    const promise = promises.get(key) ?? load(key);
    promise.catch(() => promises.delete(key));
    promises.delete(key);
    promises.set(key, promise);
    if (promises.size > capacity) promises.delete(promises.keys().next().value);
    return promise;
  };
  loadCached.has = (key) => promises.has(key);
  return loadCached;
}
