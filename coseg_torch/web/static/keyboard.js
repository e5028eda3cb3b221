// Keyboard shortcuts. A key acts only with exactly the modifiers listed here, and never behind a dialog or while typing.
import { discardQueuedActions, runInOrder } from "./action_queue.js";
import { focusSearch, searchSimilar } from "./search_tab.js";
import { selectCategory } from "./categories.js";
import { keepMask, setPresence, redo, undo } from "./label_actions.js";
import { closeTrack, reviewSelection } from "./check_tab.js";
import { stepFrames, stepRow, stepShot, togglePlay } from "./navigation.js";
import { openNextSuggestion } from "./sidebar.js";
import { state } from "./state.js";
import { cancelGesture, selectTool } from "./pointer_tools.js";
import { toggleMasks } from "./viewer.js";

const NAVIGATION_BINDINGS = {
  arrowleft: () => stepFrames(-1),
  arrowright: () => stepFrames(1),
  "shift+arrowleft": () => stepFrames(-10),
  "shift+arrowright": () => stepFrames(10),
  arrowup: () => stepRow(-1),
  arrowdown: () => stepRow(1),
  "[": () => stepShot(-1),
  "]": () => stepShot(1),
};
const GLOBAL_BINDINGS = {
  "/": focusSearch,
  z: undo,
  "ctrl+z": undo,
  "shift+z": redo,
  "ctrl+shift+z": redo,
  "ctrl+y": redo,
  ...Object.fromEntries(Array.from({ length: 9 }, (_, index) => [index + 1, () => selectCategory(index)])),
};
const BINDINGS = {
  label: {
    ...GLOBAL_BINDINGS,
    ...NAVIGATION_BINDINGS,
    " ": togglePlay,
    p: () => setPresence(true),
    a: () => setPresence(false),
    "shift+p": () => setPresence(true, "shot"),
    "shift+a": () => setPresence(false, "shot"),
    s: () => selectTool("select"),
    x: () => selectTool("exclude"),
    b: () => selectTool("brush"),
    e: () => selectTool("erase"),
    k: keepMask,
    l: searchSimilar,
    m: toggleMasks,
    n: openNextSuggestion,
    escape: cancelGesture,
  },
  check: { ...GLOBAL_BINDINGS, p: () => reviewSelection(true), a: () => reviewSelection(false), escape: closeTrack },
  search: GLOBAL_BINDINGS,
};

function getChord(event) {
  const key = event.key?.toLowerCase();
  // Some keyboards need Shift for digits and the slash, and AltGr or Option for brackets.
  if (/^[\d[\]/]$/.test(key) && !event.metaKey && (event.altKey || !event.ctrlKey)) return key;
  return [(event.ctrlKey || event.metaKey) && "ctrl", event.altKey && "alt", event.shiftKey && "shift", key]
    .filter(Boolean)
    .join("+");
}

/** Space activates a focused control, except a link to a frame, where it toggles playback. */
function belongsToControl({ target, key }) {
  if (target.closest("dialog")) return false; // a closed dialog keeps the focus until the next repaint
  if (target.id === "scope") return !/^[pa]$/i.test(key);
  if (target.closest("select, input[type=search]")) return true;
  if (key === " ") return target.matches("button:not(.frame-link), summary, input[type=checkbox]");
  return target.id === "radius" && key?.startsWith("Arrow");
}

function findAction(event) {
  if (!state.overview || document.querySelector("dialog[open]") || belongsToControl(event)) return null;
  return BINDINGS[state.tab][getChord(event)];
}

document.onkeydown = (event) => {
  const action = findAction(event);
  if (!action) return;
  event.preventDefault();
  if (event.key === "Escape") discardQueuedActions();
  if (!event.repeat || getChord(event) in NAVIGATION_BINDINGS) runInOrder(action);
};
document.onkeyup = (event) => findAction(event) && event.preventDefault(); // Firefox presses a button on release

// A clicked control gives up the focus, so that the keys go to the viewer again.
document.onclick = (event) => event.detail && event.target.closest("button, #radius, [type=checkbox]")?.blur();
