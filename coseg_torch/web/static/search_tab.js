// The Search tab: the best frames for a word or an example, to tick or cross.
import { runOnRequestedFrame } from "./action_queue.js";
import { fetchJson } from "./api.js";
import { $, createElement, formatCount, onPress, setText, sleep } from "./dom.js";
import { reportErrors } from "./errors.js";
import { getDisplayedFrame } from "./label_actions.js";
import { goTo } from "./navigation.js";
import { createSourceName } from "./sidebar.js";
import { findCategory, findVideo, state, subscribe, updateState } from "./state.js";
import { applyChange } from "./sync.js";
import { createThumbnail } from "./thumbnails.js";

const POLL_INTERVAL = 400; // milliseconds
const grid = $("hits");
const tiles = new Map(); // "version frame" -> tile, kept between searches' updates so that none flickers
let latestStatus = null;
let latestRequest = null;
let isPointerActive = false; // it has moved over the grid since the search started

async function startSearch(route, body, title) {
  const response = await applyChange(route, body);
  if (!response) return;
  latestStatus = null;
  isPointerActive = false;
  tiles.clear();
  grid.replaceChildren();
  $("search-input").value = body.text ?? "";
  updateState({ tab: "search", search: { ...response, title, text: body.text } });
  while (state.search.id === response.id && (latestStatus?.state ?? "running") === "running") {
    await sleep(POLL_INTERVAL);
    if (state.search.id === response.id && !(await loadHits())) break;
  }
}

const searchText = (text) => startSearch("search-text", { text }, `“${text.trim()}”`);

export function searchSimilar() {
  if (!state.overview.canSearch) return;
  runOnRequestedFrame(() => {
    const displayed = getDisplayedFrame();
    if (displayed) startSearch("search-mask", { displayed }, `this ${displayed.category}`);
  });
}

export const focusSearch = () => $("search-input").select();

const isWordSaved = () => !state.search?.query || findCategory(state.search.category)?.query === state.search.query;

/** Make the searched word a category, or the search text of the category with its name. Returns whether it is one. */
export async function saveSearchWord() {
  if (state.tab !== "search" || isWordSaved()) return true;
  const { category, query } = state.search;
  return !!(await applyChange("save-query", { category, query }));
}

function createTile(hit) {
  const labelHit = (present) => {
    const { category, query } = state.search;
    const hits = [{ video: hit.video, version: tile.version, frame: hit.frame }];
    applyChange("label-hits", { hits, present, category, query });
  };
  const openHit = async () => (await saveSearchWord()) && goTo(hit);
  const createButton = (className, ariaLabel, action, content) =>
    onPress(createElement("button", { className, ariaLabel, title: ariaLabel }, content), action);
  const footer = createElement(
    "footer",
    {},
    createSourceName(hit),
    createButton("quiet open", "Open this frame, to click the object", openHit, "Open"),
    createButton("tick", "It is in this frame", () => labelHit(true), "✓"),
    createButton("cross", "It is not in this frame", () => labelHit(false), "✕"),
  );
  const image = createButton("pick", "It is in this frame", () => labelHit(true), createThumbnail(hit));
  const properties = { className: "tile", version: findVideo(hit.video).version };
  const tile = createElement("div", properties, image, createElement("span", { className: "tag" }), footer);
  return tile;
}

function updateTile(hit) {
  const key = `${findVideo(hit.video).version} ${hit.frame}`;
  if (!tiles.has(key)) tiles.set(key, createTile(hit));
  const tile = tiles.get(key);
  tile.dataset.decision = { true: "accepted", false: "rejected" }[hit.present] ?? "";
  tile.querySelector(".tick").ariaPressed = hit.present === true;
  tile.querySelector(".cross").ariaPressed = hit.present === false;
  setText(tile.querySelector(".tag"), hit.score.toFixed(2) + (state.overview.photos ? "" : ` · frame ${hit.frame}`));
  return tile;
}

/** While the pointer is on the grid, new hits go to the end, so that no tile moves under a click. */
function renderHits() {
  const ranked = (latestStatus?.hits ?? []).filter(({ video }) => findVideo(video)).map(updateTile);
  const current = [...grid.children];
  const versions = new Set(state.overview.videos.map(({ version }) => version));
  const pinned = isPointerActive ? current.filter(({ version }) => versions.has(version)) : [];
  const ordered = [...new Set([...pinned, ...ranked])];
  for (const [index, tile] of ordered.entries())
    if (grid.children[index] !== tile) grid.insertBefore(tile, grid.children[index]);
  while (grid.children.length > ordered.length) grid.lastChild.remove();
}

function describeSearch() {
  const { search, overview } = state;
  if (!search) return "Type the name of an object above. Its best frames in the whole collection appear here.";
  const { state: phase = "running", done = 0, total = 0, hits = [], error } = latestStatus ?? {};
  if (error) return `The search failed: ${error}`;
  if (phase === "running" && !total)
    return `Searching for ${search.title}… The first search loads, and may download, a network.`;
  const matchCount = hits.length;
  const coverage = `${Math.floor((100 * done) / (total || 1))}% indexed`;
  const prefix =
    { running: `Searching, ${coverage}. `, stopped: `Stopped, ${coverage}; search again to go on. ` }[phase] ?? "";
  if (!matchCount) return `${prefix}Nothing matches ${search.title}${phase === "done" ? "" : " so far"}.`;
  const matches = formatCount(matchCount, overview.photos ? "photo" : "shot");
  return `${prefix}${matches} for ${search.title}. Tick a few that show ${search.category}, cross any that do not, and press Run.`;
}

function renderSearch() {
  setText($("search-hint"), describeSearch());
  $("search-hint").className = latestStatus?.error ? "error" : "dim";
  $("search").dataset.state = latestStatus?.state ?? "";
  $("save-word").hidden = isWordSaved();
  setText(
    $("save-word"),
    findCategory(state.search?.category) ? "Use this text in runs" : `Add ${state.search?.category} as a category`,
  );
  renderHits();
}

/** Returns whether the server answered. */
async function loadHits() {
  const { id, category } = state.search ?? {};
  const request = (latestRequest = {});
  const status = id && (await reportErrors("search", () => fetchJson("search", { id, category })));
  if (status && request === latestRequest && id === state.search.id) latestStatus = status;
  renderSearch();
  return !!status;
}

let isInitialized = false;

subscribe(["overview"], () => {
  if (isInitialized) return;
  isInitialized = true;
  const text = state.initialSearch ?? (state.isFirstVisit && !state.overview.result && state.overview.initialSearch);
  if (text && state.overview.canSearch) searchText(text);
});
subscribe(["overview", "search", "tab"], () => state.tab === "search" && loadHits());
subscribe(["categoryChoice"], () => {
  if (state.tab === "search" && state.category !== state.search?.category) searchText(state.category);
});
grid.onpointermove = () => (isPointerActive = true);
grid.onpointerleave = () => {
  isPointerActive = false;
  renderHits();
};
$("search-form").onsubmit = (event) => {
  event.preventDefault();
  $("search-input").blur();
  if ($("search-input").value.trim()) searchText($("search-input").value);
};
onPress($("save-word"), saveSearchWord);
onPress($("search-similar"), searchSimilar);
