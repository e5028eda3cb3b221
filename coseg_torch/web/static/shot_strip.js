// The strip of shots under the timeline.
import { $, formatCount, createElement, makeCurrent } from "./dom.js";
import { seekFrame } from "./navigation.js";
import { state, findVideo, subscribe } from "./state.js";
import { createThumbnail } from "./thumbnails.js";

const MIN_TILE_COUNT = 8; // long shots are split, so that a strip has about this many thumbnails or more
let renderedKey = null;

function createShotTiles(video, first, end, frames) {
  const length = end - first;
  const parts = Math.min(length, Math.max(1, Math.floor((MIN_TILE_COUNT * length) / frames)));
  return Array.from({ length: parts }, (_, part) => {
    const [start, frame] = [part, part + 0.5].map((fraction) => first + Math.floor((fraction * length) / parts));
    const properties = { start, className: "frame-link", ariaLabel: `Frame ${frame}`, onclick: () => seekFrame(frame) };
    return createElement("button", properties, createThumbnail({ video, frame }), createElement("small", {}, frame));
  });
}

function renderStrip() {
  const { details, shots, overview } = state;
  const video = overview.photos ? null : findVideo(details?.name);
  const percent = Math.round((100 * shots?.scanned) / details?.frames) || 0;
  $("shots-title").textContent = shots?.cuts
    ? formatCount(shots.cuts.length + 1, "shot")
    : video
      ? `Finding shots… ${percent}%`
      : "Shots";
  const bounds = video ? [0, ...(shots?.cuts ?? []), details.frames] : [];
  const key = `${video?.version} ${bounds}`;
  if (key !== renderedKey) {
    const groups = bounds.slice(1).map((end, shot) => createShotTiles(video.name, bounds[shot], end, details.frames));
    $("strip").replaceChildren(...groups.map((tiles) => createElement("div", { className: "shot" }, ...tiles)));
  }
  renderedKey = key;
  markCurrent();
}

function markCurrent() {
  makeCurrent(
    $("strip"),
    [...$("strip").querySelectorAll("button")].findLast(({ start }) => start <= state.requested?.frame),
  );
}

subscribe(["details", "shots"], renderStrip);
subscribe(["requested"], markCurrent);
