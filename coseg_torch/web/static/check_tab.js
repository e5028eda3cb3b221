// The Check tab: one tile for each track, lowest score first, to accept or reject whole or to open into its frames.
import { fetchJson } from "./api.js";
import { $, createElement, formatCount, onPress, setText } from "./dom.js";
import { reportErrors } from "./errors.js";
import { goTo } from "./navigation.js";
import { createLocationName, createSourceName } from "./sidebar.js";
import { findCategory, findVideo, state, subscribe } from "./state.js";
import { applyChange } from "./sync.js";
import { createThumbnail } from "./thumbnails.js";

const PAGE_SIZE = 48;
const DECISION_TEXTS = { accepted: "✓ Kept", rejected: "✕ Rejected" };
let listing = { key: null }; // the displayed result and category, the open track, and the tile limit
let trackListing = null; // the listing and scroll offset to return to from an open track
let latestRequest = null;
let anchorIndex = 0; // of the tile clicked last, where a Shift+click's range starts

const getTiles = () => [...$("tiles").children];
const isSelected = (tile) => tile.firstChild.ariaPressed === "true";

function selectTiles(tiles, selected) {
  for (const tile of tiles) tile.firstChild.ariaPressed = selected;
  const count = getTiles().filter(isSelected).length;
  Object.assign($("accept"), { disabled: !count, textContent: count ? `Accept ${count}` : "Accept" });
  Object.assign($("reject"), { disabled: !count, textContent: count ? `Reject ${count}` : "Reject" });
  Object.assign($("select-all"), {
    disabled: !getTiles().length,
    textContent: count ? "Select none" : "Select the rest",
  });
}

function showListing(newListing, tiles = []) {
  listing = newListing;
  $("tiles").replaceChildren(...tiles);
  selectTiles([], false);
}

function openTrack(track) {
  trackListing = { listing, tiles: getTiles(), scrollTop: $("tiles-area").scrollTop };
  showListing({ ...listing, track, limit: PAGE_SIZE });
  renderTiles();
}

export function closeTrack() {
  if (!listing.track) return;
  showListing(trackListing.listing, trackListing.tiles);
  $("tiles-area").scrollTop = trackListing.scrollTop;
  renderTiles();
}

function createTile(item, index) {
  const hasFrames = item.frameCount > 1;
  const ariaLabel = `${item.video}, ${hasFrames ? `frames ${item.first} to ${item.last}` : `frame ${item.frame}`}`;
  const pick = createElement("button", { className: "pick", ariaPressed: false, ariaLabel });
  const names = hasFrames ? [createSourceName(item)] : createLocationName(item);
  const frameButton = createElement(
    "button",
    { className: "quiet frames", title: `Open frames ${item.first}–${item.last}`, onclick: () => openTrack(item) },
    `${item.frameCount} frames`,
  );
  const editButton = createElement("button", { className: "quiet edit", onclick: () => goTo(item) }, "Edit");
  const footer = createElement("footer", {}, ...names, ...(hasFrames ? [frameButton] : []), editButton);
  const tile = createElement(
    "div",
    { className: "tile", item },
    pick,
    createElement("span", { className: "tag" }),
    footer,
  );
  pick.onclick = (event) => {
    const start = event.shiftKey ? anchorIndex : index;
    selectTiles(getTiles().slice(Math.min(start, index), Math.max(start, index) + 1), !isSelected(tile));
    anchorIndex = index;
  };
  return tile;
}

function updateTile(tile, item) {
  const { track, maskVersion, decision, counts = {}, score } = item;
  if (tile.maskVersion !== maskVersion) {
    const { category, result } = listing;
    tile.firstChild.replaceChildren(createThumbnail(item, { category, result, track, maskVersion }));
  }
  tile.maskVersion = maskVersion;
  tile.dataset.decision = decision ?? "";
  const parts = [
    score.toFixed(2),
    counts.accepted && `${counts.accepted} kept`,
    counts.rejected && `${counts.rejected} rejected`,
  ];
  setText(tile.querySelector(".tag"), DECISION_TEXTS[decision] ?? parts.filter(Boolean).join(" · "));
}

function describeListing(total) {
  const { category, result, track } = listing;
  const instruction = `Accept masks that are right, reject what is no ${category}, and edit the others.`;
  if (!result) return "Press Run first. What it finds appears here, lowest score first.";
  if (!total) return `The last run found no ${category}.`;
  if (track) return `${formatCount(total, "frame")} of this track. ${instruction}`;
  return `${formatCount(total, state.overview.photos ? "object" : "track")}, lowest score first. ${instruction}`;
}

/** Tiles keep their positions once reviewed, so that nothing moves under the pointer. */
async function renderTiles() {
  const { tab, category, overview } = state;
  if (tab !== "check") return;
  const result = overview.result?.id ?? null;
  const resultCategories = findCategory(category).resultCategories;
  const key = JSON.stringify([result, category, resultCategories, overview.videos]);
  if (key !== listing.key) showListing({ key, result, category, limit: PAGE_SIZE });
  const { track, limit } = listing;
  const request = (latestRequest = { category, limit, ...(track && { video: track.video, track: track.track }) });
  $("close-track").hidden = !track;
  const response = await reportErrors("tracks", () => fetchJson(track ? "track-frames" : "tracks", request));
  if (!response || request !== latestRequest || response.result !== result) return;
  response.items.forEach((item, index) => {
    updateTile($("tiles").children[index] ?? $("tiles").appendChild(createTile(item, index)), item);
  });
  selectTiles([], false);
  $("more").hidden = response.items.length === response.total;
  setText($("check-hint"), describeListing(response.total));
}

export async function reviewSelection(accept) {
  const { result, category, track: openedTrack } = listing;
  const selected = getTiles().filter(isSelected);
  const items = selected.map(({ item: { video, track, frame } }) => ({
    video,
    version: findVideo(video).version,
    track,
    frame: openedTrack ? frame : null,
  }));
  if (items.length && (await applyChange("review", { items, accept, category, result }))) selectTiles(selected, false);
}

function toggleRemaining() {
  const undecided = getTiles().filter((tile) => !tile.dataset.decision);
  getTiles().some(isSelected) ? selectTiles(getTiles(), false) : selectTiles(undecided, true);
}

subscribe(["tab", "category", "overview"], renderTiles);
$("close-track").onclick = closeTrack;
$("more").onclick = () => {
  listing.limit += PAGE_SIZE;
  renderTiles();
};
onPress($("select-all"), toggleRemaining);
onPress($("accept"), () => reviewSelection(true));
onPress($("reject"), () => reviewSelection(false));
