// Defers an action on a frame until that frame is displayed. Later keys wait behind it, so that their order holds.
import { isSameLocation, state, subscribe } from "./state.js";

let queue = [];

/** During playback the displayed frame always lags, and is the one that the user means. */
function isFrameReady() {
  const { requested, displayed, playing, category } = state;
  return playing || !requested || (isSameLocation(requested, displayed) && displayed.category === category);
}

/** Call `action` after the queued actions. */
export function runInOrder(action) {
  queue.length ? queue.push({ action }) : action();
}

/** Call `action(wasDeferred)` once the requested frame is displayed. */
export function runOnRequestedFrame(action) {
  isFrameReady() && !queue.length ? action(false) : queue.push({ action: () => action(true), needsFrame: true });
}

export const discardQueuedActions = () => (queue = []);

/** An action may defer itself when it runs, and then stays ahead of the remaining ones. */
function drainQueue() {
  while (queue.length && (!queue[0].needsFrame || isFrameReady())) {
    const [{ action }, ...remaining] = queue;
    queue = [];
    action();
    queue.push(...remaining);
  }
}

subscribe(["displayed"], () => queueMicrotask(drainQueue));
// With the pointer, the user may go to another frame than the one that the queued keys were for.
document.addEventListener(
  "pointerdown",
  ({ target }) => target.closest("#presence-controls") || discardQueuedActions(),
  true,
);
