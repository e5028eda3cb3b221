// Selects the requested frame: stepping, playback, the filter, and the URL fragment that survives a reload.
import { $ } from "./dom.js";
import { matchesFilter } from "./names.js";
import { isSameLocation, state, TABS, updateState, findVideo, subscribe } from "./state.js";

const DEFAULT_FPS = 25;
const lastVisited = new Map(); // video -> its last requested frame
let animation = null;

export const rowContains = (row, location) =>
  row.video === location?.video && (row.frame ?? location.frame) === location.frame;
export const getFilteredRows = () => state.overview.rows.filter((row) => matchesFilter(row.fileName, state.filter));
const isListed = (location) => getFilteredRows().some((row) => rowContains(row, location));

export function getLastFrameIndex() {
  const { details, requested } = state;
  return Math.max(0, (details?.name === requested?.video ? details : findVideo(requested?.video))?.frames - 1 || 0);
}

function requestFrame(video, frame, changes = {}) {
  lastVisited.set(video, frame);
  updateState({
    requested: isSameLocation(state.requested, { video, frame }) ? state.requested : { video, frame },
    ...changes,
  });
}

function stopPlayback() {
  cancelAnimationFrame(animation);
  updateState({ playing: false });
}

/** Go to a frame, clearing a filter that would hide it. */
export function goTo({ video, frame }) {
  if (!findVideo(video)) return;
  stopPlayback();
  requestFrame(video, frame, { tab: "label", filter: isListed({ video, frame }) ? state.filter : "" });
}

export const openRow = (row) => goTo({ video: row.video, frame: row.frame ?? lastVisited.get(row.video) ?? 0 });

/** Cancel any pending navigation and return the displayed frame, the only one that a label may apply to. */
export function pinDisplayedFrame() {
  const { displayed } = state;
  if (!displayed || state.tab !== "label" || !isListed(displayed)) return null;
  goTo(displayed);
  return displayed;
}

export function seekFrame(frame) {
  if (state.requested) goTo({ video: state.requested.video, frame: Math.min(Math.max(frame, 0), getLastFrameIndex()) });
}

export function stepFrames(frames) {
  if (state.overview.photos) return stepRow(frames);
  if (state.playing) pinDisplayedFrame();
  seekFrame(state.requested?.frame + frames);
}

export function stepShot(direction) {
  const [starts, frame] = [[0, ...(state.shots?.cuts ?? [])], state.requested?.frame];
  seekFrame(
    (direction > 0 ? starts.find((start) => start > frame) : starts.findLast((start) => start < frame)) ?? frame,
  );
}

export function stepRow(distance) {
  const rows = getFilteredRows();
  const index = rows.findIndex((row) => rowContains(row, state.requested)) + distance;
  if (rows.length) openRow(rows[Math.min(Math.max(index, 0), rows.length - 1)]);
}

/** Playback follows the clock and drops late frames. With masks, it keeps to the frames that were analysed. */
export function togglePlay() {
  if (state.playing) return pinDisplayedFrame() ?? stopPlayback();
  if (!state.requested || state.overview.photos) return;
  const { video, frame: from } = state.requested;
  const [first, start] = [from >= getLastFrameIndex() ? 0 : from, performance.now()];
  const advancePlayback = () => {
    const { fps, presence } = state.details ?? {};
    const dueFrame = Math.min(
      getLastFrameIndex(),
      first + Math.floor(((performance.now() - start) / 1000) * (fps ?? DEFAULT_FPS)),
    );
    let frame = dueFrame;
    while (state.masks && presence?.size && frame > first && !presence.has(frame)) frame--;
    animation = requestAnimationFrame(advancePlayback);
    requestFrame(video, frame, { playing: true });
    if (dueFrame === getLastFrameIndex() && (!state.displayed || isSameLocation(state.displayed, state.requested)))
      stopPlayback();
  };
  advancePlayback();
}

/** The requested frame must exist, in a video that passes the filter. */
function clampRequestedFrame() {
  if (isListed(state.requested))
    return state.details && state.requested.frame > getLastFrameIndex() && seekFrame(getLastFrameIndex());
  stopPlayback();
  const [row] = getFilteredRows();
  row ? requestFrame(row.video, row.frame ?? lastVisited.get(row.video) ?? 0) : updateState({ requested: null });
}

let previousRows = [];

/** Stay on the open file when it is renamed, or when its index among the photos changes. */
function followOpenFile() {
  const { requested, overview } = state;
  const [previous, knownNames] = [
    previousRows.find((row) => rowContains(row, requested)),
    new Set(previousRows.map(({ name }) => name)),
  ];
  previousRows = overview.rows;
  if (!previous) return;
  const sameFile = overview.rows.filter(({ fileId }) => fileId && fileId === previous.fileId);
  const findByName = (rows) => rows.find(({ name }) => name === previous.name);
  const row = findByName(sameFile) ?? sameFile.find(({ name }) => !knownNames.has(name)) ?? findByName(overview.rows);
  if (row)
    requestFrame(
      row.video,
      row.frame ?? requested.frame,
      matchesFilter(row.fileName, state.filter) ? {} : { filter: "" },
    );
  if (row && row.video !== previous.video) stopPlayback();
}

function readUrlFragment() {
  const { video, frame, category, tab, search } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const requested = video ? { video, frame: Math.max(0, parseInt(frame) || 0) } : null;
  if (requested) lastVisited.set(video, requested.frame);
  updateState({
    requested,
    category,
    tab: TABS.includes(tab) ? tab : "label",
    initialSearch: search,
    isFirstVisit: !location.hash,
  });
}

let writeTimer = null;

/** Browsers limit how often the URL may change, so updates are throttled. */
function writeUrlFragment() {
  writeTimer ??= setTimeout(() => {
    const { requested, category, tab } = state;
    const search = tab === "search" && state.search?.text;
    history.replaceState(
      null,
      "",
      `#${new URLSearchParams({ ...requested, category, tab, ...(search && { search }) })}`,
    );
    writeTimer = null;
  }, 100);
}

readUrlFragment();
subscribe(["overview"], followOpenFile);
subscribe(["overview", "filter", "details"], clampRequestedFrame);
subscribe(["requested", "category", "tab", "search"], writeUrlFragment);
subscribe(["tab"], stopPlayback);
subscribe(["playing"], () => ($("play").textContent = state.playing ? "Pause" : "Play"));
$("back").onclick = () => stepFrames(-1);
$("forward").onclick = () => stepFrames(1);
$("play").onclick = togglePlay;
$("scrubber").oninput = (event) => seekFrame(+event.target.value);
