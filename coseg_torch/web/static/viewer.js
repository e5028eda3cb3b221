// Displays the requested frame together with its masks.
import { discardQueuedActions } from "./action_queue.js";
import { $, createElement, sleep } from "./dom.js";
import { clearError, showError } from "./errors.js";
import { fetchImage, postJson } from "./api.js";
import { isSameLocation, state, updateState, findVideo, subscribe } from "./state.js";

const DIM_DELAY = 300; // milliseconds until an image that is being replaced dims
const PREPARE_DELAY = 150; // on one frame, until the server prepares it for a click
const RETRY_DELAY = { error: 1500, preview: 20, propagation: 400 };
let busy = false;
let renderedRequest = null; // the request behind what is on the screen

function getCurrentRequest() {
  const video = findVideo(state.requested?.video);
  const { masks, category, overview } = state;
  return video ? { ...state.requested, version: video.version, masks, category, revision: overview.revision } : null;
}

async function loadImage(route, query) {
  const { blob, metadata } = await fetchImage(route, query);
  const image = createElement("img", {
    src: URL.createObjectURL(blob),
    alt: $(route).alt,
    id: route,
    draggable: false,
  });
  await image.decode();
  URL.revokeObjectURL(image.src);
  return { image, metadata };
}

async function displayFrame(request) {
  const { video, version, frame, category, masks, revision } = request;
  const isSameFrame = state.displayed?.version === version && state.displayed.frame === frame;
  const dimTimer = setTimeout(() => ($("stage").ariaBusy = !isSameFrame), DIM_DELAY);
  try {
    const [image, overlay] = await Promise.all([
      isSameFrame ? null : loadImage("frame", { video, version, frame }),
      masks ? loadImage("overlay", { video, version, frame, category }) : null,
    ]);
    const isCancelled = isSameLocation(state.requested, state.displayed) && !isSameLocation(state.requested, request);
    if (isCancelled || state.requested?.video !== video) return; // the user navigated elsewhere while this was loading
    if (overlay?.metadata.pending && isSameFrame && state.displayed.category === category && state.displayed.masks) {
      overlay.image = $("overlay"); // the previous mask stays until the new one is ready
    }
    if (image) $("frame").replaceWith(image.image);
    overlay ? $("overlay").replaceWith(overlay.image) : $("overlay").removeAttribute("src");
    renderedRequest = request;
    updateState({
      displayed: {
        video,
        version,
        frame,
        category,
        revision,
        metadata: image?.metadata ?? state.displayed.metadata,
        masks: overlay?.metadata,
      },
    });
    overlay?.metadata.error ? showError("image", new Error(overlay.metadata.error)) : clearError("image");
  } finally {
    clearTimeout(dimTimer);
    $("stage").ariaBusy = false;
  }
}

/** One request at a time, always for the newest frame, so that scrubbing never builds a backlog. */
async function loadRequestedFrame() {
  const request = getCurrentRequest();
  if (busy || JSON.stringify(request) === JSON.stringify(renderedRequest)) return;
  if (!request) {
    renderedRequest = null;
    clearError("image");
    return updateState({ displayed: null });
  }
  busy = true;
  try {
    await displayFrame(request);
    if (state.displayed?.masks?.pending) retryAfter(RETRY_DELAY.preview);
    else if (state.displayed?.masks?.propagating) retryAfter(RETRY_DELAY.propagation);
  } catch (error) {
    renderedRequest = request;
    updateState({ displayed: null });
    discardQueuedActions();
    showError("image", error);
    retryAfter(RETRY_DELAY.error);
  }
  busy = false;
  loadRequestedFrame();
}

async function retryAfter(delay) {
  const request = renderedRequest;
  await sleep(delay);
  if (renderedRequest !== request) return;
  renderedRequest = { outdated: true };
  loadRequestedFrame();
}

function renderViewport() {
  const { displayed, requested, overview } = state;
  $("viewport").hidden = !displayed;
  $("empty-message").hidden = !!requested;
  $("empty-message").textContent = overview.rows.length
    ? "Nothing matches the filter."
    : "The inputs hold nothing to show.";
  Object.assign($("viewport").dataset, {
    video: displayed?.video,
    frame: displayed?.frame,
    masks: displayed?.masks?.origin,
    revision: displayed?.revision,
    pending: !!displayed?.masks?.pending,
    propagating: !!displayed?.masks?.propagating,
  });
  if (displayed) $("viewport").style.setProperty("--aspect", displayed.metadata.size[0] / displayed.metadata.size[1]);
}

let prepareTimer = null;
let preparedKey = null;
let isPreparing = false;

/** One request at a time: the server answers when the frame is ready, and a browser has few connections. */
async function prepareFrame() {
  const [key, { video, frame }] = [preparedKey, state.displayed ?? {}];
  if (isPreparing || !key) return;
  isPreparing = true;
  await postJson("prepare", { video, frame }).catch(() => {});
  isPreparing = false;
  key === preparedKey ? ($("viewport").dataset.prepared = true) : prepareFrame();
}

function schedulePreparation() {
  const { displayed, playing, tab, overview } = state;
  const isIdle = displayed && !playing && tab === "label";
  const key = isIdle ? `${displayed.version} ${displayed.frame} ${overview.hasTarget}` : null;
  if (key === preparedKey) return;
  preparedKey = key;
  $("viewport").dataset.prepared = false;
  clearTimeout(prepareTimer);
  prepareTimer = setTimeout(prepareFrame, PREPARE_DELAY);
}

export const toggleMasks = () => updateState({ masks: !state.masks });

subscribe(["requested", "masks", "category", "overview"], loadRequestedFrame);
subscribe(["displayed", "requested", "overview"], renderViewport);
subscribe(["displayed", "playing", "tab"], schedulePreparation);
subscribe(["masks"], () => ($("masks").ariaPressed = state.masks));
$("masks").onclick = toggleMasks;
