// Error banners. Each has a cause, and is removed when that cause is resolved.
import { $, createElement } from "./dom.js";

const banners = new Map();

export function clearError(cause) {
  banners.get(cause)?.remove();
  banners.delete(cause);
}

export function showError(cause, error) {
  cause = error.cause ?? cause;
  if (banners.get(cause)?.firstChild.textContent === error.message) return;
  clearError(cause);
  const dismiss = createElement("button", { onclick: () => (banners.get(cause).hidden = true) }, "Dismiss");
  banners.set(cause, createElement("div", {}, createElement("span", {}, error.message), dismiss));
  $("errors").append(banners.get(cause));
}

/** Return the result of `action`. On an error, show a banner until an action with the same `cause` succeeds. */
export async function reportErrors(cause, action) {
  try {
    const result = await action();
    clearError(cause);
    return result;
  } catch (error) {
    showError(cause, error);
  }
}
