// The page's state. Each module renders from it whenever a key that it subscribes to changes.

export const TABS = ["search", "label", "check"];

export const state = {
  overview: null, // the inputs, categories and result, as the server last gave them
  task: { state: "idle" }, // the run or export
  loading: false, // the server is reading a result
  tab: "label",
  category: null,
  categoryChoice: null, // a new object whenever the user selects a category
  search: null, // {id, category, query, title, text} of this page's last search
  initialSearch: null, // the search text in the URL at load
  isFirstVisit: true, // the URL had no fragment at load
  toast: null, // {text, canUndo}: a side effect of the last change
  tool: "select",
  masks: true,
  filter: "",
  playing: false,
  isEditPending: false, // a mask edit is pending
  requested: null, // {video, frame}
  displayed: null, // the frame on the screen, which may lag behind; labels only ever go here
  details: null, // the requested video's frame count, labels and presence
  shots: null, // its cuts, or the progress of the scan for them
};

const subscriptions = [];

export function subscribe(keys, listener) {
  subscriptions.push({ keys, listener });
}

export function updateState(changes) {
  const changed = Object.keys(changes).filter((key) => state[key] !== changes[key]);
  Object.assign(state, changes);
  if (!state.overview) return;
  for (const { keys, listener } of subscriptions) if (keys.some((key) => changed.includes(key))) listener();
}

export const findVideo = (name) => state.overview.videos.find((video) => video.name === name);
export const findCategory = (category) => state.overview.categories.find(({ name }) => name === category);
export const getCategoryColor = (category) => findCategory(category)?.color;
export const isSameLocation = (a, b) => !!a && !!b && a.video === b.video && a.frame === b.frame;

/** The details of the video on the screen, if they have arrived. */
export const getDisplayedDetails = () => (state.details?.name === state.displayed?.video ? state.details : null);

/** The labels of the frame on the screen, of all categories. */
export const getDisplayedLabels = () =>
  getDisplayedDetails()?.labels.filter(
    ({ first, last }) => first <= state.displayed.frame && state.displayed.frame <= last,
  ) ?? [];
