// The actions that change the displayed frame's labels, with undo and redo.
import { runOnRequestedFrame } from "./action_queue.js";
import { $, onPress, showDialog } from "./dom.js";
import { goTo, pinDisplayedFrame } from "./navigation.js";
import { state, subscribe, updateState } from "./state.js";
import { applyChange, submitChange } from "./sync.js";

let pendingCount = 0;
let isScopeClicked = false;

/** Identify the displayed frame. The server refuses a change if the video or its result has changed since. */
export function getDisplayedFrame() {
  const displayed = pinDisplayedFrame();
  if (!displayed) return null;
  const { video, version, frame, masks } = displayed;
  const result = (masks ? masks.result : state.overview.result?.id) ?? null;
  return { video, version, frame, category: state.category, result };
}

/** Submit a change that computes a mask, and show that it is pending. */
export async function submitMaskEdit(route, displayed, body = {}) {
  if (!displayed) return;
  updateState({ isEditPending: ++pendingCount > 0 });
  await applyChange(route, { displayed, ...body });
  updateState({ isEditPending: --pendingCount > 0 });
}

export function keepMask() {
  runOnRequestedFrame(() => state.masks && !state.playing && submitMaskEdit("keep", getDisplayedFrame()));
}

/** The scope falls back to one frame after each use, so that no later key labels a whole video by accident. */
export function setPresence(present, scope = $("scope").value) {
  $("scope").value = "frame";
  $("scope").blur();
  runOnRequestedFrame(async (wasDeferred) => {
    // A deferred key never removes a label, which the user had not seen yet.
    const body = { displayed: getDisplayedFrame(), present, scope, toggle: !wasDeferred };
    const response = body.displayed && (await applyChange("presence", body));
    if (!response?.question) return;
    $("confirm-text").textContent = response.question;
    showDialog($("confirm-dialog"), () => submitChange("presence", { ...body, confirmed: true }));
  });
}

async function stepHistory(route) {
  const { location } = (await applyChange(route)) ?? {};
  if (location && state.tab === "label") goTo(location);
}

export const undo = () => stepHistory("undo");
export const redo = () => stepHistory("redo");

function renderControls() {
  const { overview } = state;
  Object.assign($("undo"), { disabled: !overview.undo, title: `Undo ${overview.undo ?? ""} (Z)` });
  Object.assign($("redo"), { disabled: !overview.redo, title: `Redo ${overview.redo ?? ""} (Shift+Z)` });
  const titles = overview.photos ? ["This photo", "", "All photos"] : ["This frame", "This shot", "Whole video"];
  titles.forEach((title, index) => ($("scope").options[index].text = title));
  $("scope").options[1].disabled = overview.photos; // or the arrow keys would stop at it
}

function renderToast() {
  $("toast").hidden = !state.toast;
  $("toast-text").textContent = state.toast?.text ?? "";
  $("toast-undo").hidden = !state.toast?.canUndo;
}

subscribe(["overview"], renderControls);
subscribe(["toast"], renderToast);
// After a choice with the pointer, the arrow keys go to the viewer again. From the keyboard, the menu keeps them.
$("scope").onpointerdown = () => (isScopeClicked = true);
$("scope").onblur = () => (isScopeClicked = false);
$("scope").onchange = () => isScopeClicked && $("scope").blur();
onPress($("present"), () => setPresence(true));
onPress($("absent"), () => setPresence(false));
onPress($("keep"), keepMask);
onPress($("toast-undo"), undo);
$("toast-dismiss").onclick = () => updateState({ toast: null });
$("undo").onclick = undo;
$("redo").onclick = redo;
