// Keeps the state in sync with the server. Changes and refreshes are serialized, so the page shows what was saved.
import { sleep } from "./dom.js";
import { clearError, reportErrors } from "./errors.js";
import { fetchJson, postJson } from "./api.js";
import { findCategory, state, updateState, subscribe } from "./state.js";

const POLL_INTERVAL = { running: 250, idle: 700 }; // milliseconds
let queue = Promise.resolve();

function enqueue(action) {
  const result = queue.then(action);
  queue = result.catch(() => {});
  return result;
}

/** Return the current name of a category that may have been renamed or merged, here or in another tab. */
function resolveCategory(name, overview) {
  const successors = new Map(overview.successors);
  while (!overview.categories.some((category) => category.name === name)) {
    const successor = successors.get(name);
    if (!successors.delete(name)) return undefined;
    name = successor;
  }
  return name;
}

/** `response` is that of the change that was just made, if any. */
async function refreshState(response) {
  const { task, loading, revision } = await fetchJson("status");
  const overview = revision === state.overview?.revision ? state.overview : await fetchJson("overview");
  const selected =
    overview.categories.find(({ name }) => name === response?.category)?.name ??
    resolveCategory(state.category, overview);
  const category = selected ?? overview.categories[0].name;
  let { toast, search } = state;
  if (response || overview.undo !== state.overview?.undo) toast = null; // its Undo would be of another step
  if (response?.notice) toast = { text: response.notice, canUndo: true };
  else if (!selected && state.overview?.hasCategories)
    toast = { text: `${state.category} is gone; ${category} is selected now.` };
  if (search && overview !== state.overview && findCategory(search.category)) {
    search = { ...search, category: resolveCategory(search.category, overview) ?? search.category };
  }
  updateState({ overview, task, loading, category, toast, search });
}

/** Make a change on the server. Its response may name a category to select, and hold a notice. An error is thrown. */
export const submitChange = (route, body) =>
  enqueue(async () => {
    const response = (await postJson(route, body)) ?? {};
    await refreshState(response);
    return response;
  });

/** Like `submitChange`, but an error becomes a banner, until a change succeeds or the user navigates. */
export const applyChange = (route, body) => reportErrors("change", () => submitChange(route, body));

subscribe(["requested", "tab", "category"], () => clearError("change"));

export async function pollServer() {
  for (;;) {
    await reportErrors("status", () => enqueue(() => refreshState()));
    await sleep(POLL_INTERVAL[state.task.state === "running" || state.loading ? "running" : "idle"]);
  }
}
