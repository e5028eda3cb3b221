// Switches between the Search, Label and Check tabs.
import { $ } from "./dom.js";
import { state, subscribe, TABS, updateState } from "./state.js";

subscribe(["tab", "overview"], () => {
  const { canSearch, photos } = state.overview;
  document.body.dataset.tab = state.tab;
  document.body.classList.toggle("photos", photos);
  document.body.classList.toggle("no-search", !canSearch);
  for (const tab of TABS) $(`tab-${tab}`).ariaPressed = state.tab === tab;
});
for (const tab of TABS) $(`tab-${tab}`).onclick = () => updateState({ tab });
