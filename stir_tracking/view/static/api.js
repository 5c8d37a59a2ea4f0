// HTTP requests. URLs are relative, so they include the access token in the page's path.

import { state } from "./state.js";

export const BAD_REQUEST = 400;
export const CONFLICT = 409; // another window has saved a revision
export const PRECONDITION_FAILED = 412; // a later run has replaced the result

class RequestError extends Error {
  /** `status` is the HTTP status, or 0 if there was no response. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const getRecordingUrl = (path) => `recordings/${state.recording.key}/${path}`;

/** Sends `content` as JSON. Throws a RequestError unless the response has a success status. */
export async function sendRequest(url, method = "GET", content = undefined) {
  const options = { method };
  if (content !== undefined) {
    options.body = JSON.stringify(content);
    options.headers = { "Content-Type": "application/json" };
  }
  const response = await fetch(url, options).catch(() => {
    throw new RequestError("stir view does not respond: restart it, and open the link that it prints.", 0);
  });
  if (!response.ok) throw new RequestError(await response.text(), response.status);
  return response;
}

export const fetchJson = async (url, method, content) => (await sendRequest(url, method, content)).json();
