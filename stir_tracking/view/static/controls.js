// Behaviour shared by the page's buttons, number inputs, message box and confirmation dialog.

import { showMessage, state, watchState } from "./state.js";
import { $, clamp, setText } from "./utils.js";

/** Resolves to true if the user accepts. */
export function askConfirmation(question, acceptText) {
  const dialog = $("#confirmation");
  setText($("#confirmation p"), question);
  setText($("#confirmation [value=accept]"), acceptText);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "accept");
  });
}

/** Returns the value of `input` clamped to its limits, null if it was cleared, or `fallback` if it is invalid. */
function parseNumberInput(input, fallback) {
  if (!input.value && !input.validity.badInput && !input.required) return null;
  const number = input.step === "any" ? input.valueAsNumber : Math.round(input.valueAsNumber);
  return Number.isNaN(number) ? fallback : clamp(number, Number(input.min), Number(input.max));
}

/** Binds `input` to a `field` of the annotations, so that it always shows the value in use. */
export function bindNumberInput(input, field, onChange) {
  const renderValue = () => {
    input.value = state.annotations[field] ?? "";
  };
  const commitValue = () => {
    const value = parseNumberInput(input, state.annotations[field]);
    if (value !== state.annotations[field]) onChange({ [field]: value });
    renderValue();
  };
  input.onchange = commitValue;
  input.onblur = commitValue;
  let previousValue;
  watchState(["annotations"], () => {
    if (previousValue !== state.annotations[field]) renderValue(); // an unrelated change must not interrupt typing
    previousValue = state.annotations[field];
  });
}

/** A double click or a held Enter key activates a button once, unless the button has `data-repeatable`. */
function suppressRepeatedActivation() {
  const isSingleUse = (target) => target.matches("button:not([data-repeatable])");
  const suppressEvent = (event) => {
    event.preventDefault();
    event.stopPropagation();
  };
  let firstClickTarget = null;
  const onClick = (event) => {
    const { detail: clickCount, target } = event;
    // After a mouse click, Space toggles playback and does not activate the control again.
    if (clickCount && target.matches(":is(main, header, #message) :is(button, [type=checkbox], summary)")) {
      $("#image").focus();
    }
    if (clickCount === 1) firstClickTarget = target;
    // The first click may have closed a dialog or a message, so that the second hits the image behind it.
    const isClickThrough = firstClickTarget?.matches("button") && target !== firstClickTarget;
    if (clickCount > 1 && (isSingleUse(target) || isClickThrough)) suppressEvent(event);
  };
  const onKeyDown = (event) => {
    if (event.repeat && event.key === "Enter" && isSingleUse(event.target)) suppressEvent(event);
  };
  addEventListener("click", onClick, true);
  addEventListener("keydown", onKeyDown, true);
}

export function initializeControls() {
  suppressRepeatedActivation();
  $("#message button").onclick = () => showMessage("");
  watchState(["message"], () => {
    $("#message").hidden = !state.message;
    setText($("#message p"), state.message);
  });
}
