// The sidebar: the frames to check next, and the labels of the video or photo on the screen.
import {
  $,
  createElement,
  makeCurrent,
  onPress,
  getPresenceSymbol,
  setCategoryColor,
  getPresenceClass,
} from "./dom.js";
import { goTo } from "./navigation.js";
import { createTruncatedName } from "./names.js";
import { isSameLocation, state, getCategoryColor, updateState, subscribe } from "./state.js";
import { applyChange } from "./sync.js";
import { createThumbnail } from "./thumbnails.js";

/** Create the short name of a frame's video, or of its photo. */
export function createSourceName({ video, frame }) {
  const { photos, rows } = state.overview;
  return createTruncatedName(
    photos ? rows[frame].name : video,
    rows.map((row) => row.name),
  );
}

/** Create the source's name and, for a video, the frame's index. */
export function createLocationName(location) {
  const index = state.overview.photos ? [] : [createElement("small", {}, `frame ${location.frame}`)];
  return [createSourceName(location), ...index];
}

function openLocation(location) {
  updateState({ category: location.category ?? state.category, tool: location.question ? "select" : state.tool });
  goTo(location);
}

export function openNextSuggestion() {
  const { suggestions } = state.overview;
  const after = suggestions.findIndex((location) => isSameLocation(location, state.requested)) + 1;
  const rotated = [...suggestions.slice(after), ...suggestions.slice(0, after)];
  if (rotated.length) openLocation(rotated.find((location) => !location.answered) ?? rotated[0]);
}

function renderSuggestions() {
  const { suggestions, result, labelsPath } = state.overview;
  $("start").hidden = !!result;
  $("last-run").hidden = !result;
  $("explanation").textContent = result?.explanation ?? "";
  $("next").hidden = !suggestions.length;
  $("saved").textContent = `Saved at once to ${labelsPath}`;
  const cards = suggestions.map((location) => {
    const note = location.answered
      ? `✓ ${location.category} labelled`
      : (location.question ?? (location.present ? `${location.category}?` : `no ${location.category}?`));
    const properties = {
      location,
      className: `frame-link ${location.question ? "question" : ""}`,
      onclick: () => openLocation(location),
    };
    return createElement(
      "button",
      properties,
      createThumbnail(location),
      ...createLocationName(location),
      createElement("small", { className: location.answered ? "yes" : "" }, note),
    );
  });
  $("suggestions").replaceChildren(...cards);
}

function createLabelChip(video, { id, first, last, present, category, kind }) {
  const frames = state.overview.photos ? "" : ` at ${first}${first === last ? "" : `–${last}`}`;
  const description = kind === "frames" ? (present ? "present" : "absent") : present ? kind : "not this";
  const prefix = state.overview.categories.length > 1 ? `${category}: ` : "";
  const properties = {
    className: `frame-link ${getPresenceClass(present)}`,
    title: category,
    onclick: () => openLocation({ video, frame: first, category }),
  };
  const open = createElement(
    "button",
    properties,
    createElement("span", { className: "swatch" }),
    `${getPresenceSymbol(present)} ${prefix}${description}${frames}`,
  );
  const remove = createElement(
    "button",
    { ariaLabel: `Remove ${category} ${description}${frames}`, title: "Remove" },
    "×",
  );
  onPress(remove, () => applyChange("remove-label", { id }));
  return setCategoryColor(createElement("div", { className: "joined" }, open, remove), getCategoryColor(category));
}

function renderLabels() {
  const { details, requested, overview } = state;
  const isRelevant = ({ first, last }) => !overview.photos || (first <= requested?.frame && requested.frame <= last);
  const chips = details?.labels.filter(isRelevant).map((label) => createLabelChip(details.name, label)) ?? [];
  $("labels").replaceChildren(...(chips.length ? chips : ["None yet."]));
}

subscribe(["overview"], renderSuggestions);
subscribe(["overview", "requested"], () => {
  makeCurrent(
    $("suggestions"),
    [...$("suggestions").children].find(({ location }) => isSameLocation(location, state.requested)),
  );
});
subscribe(["details"], renderLabels);
subscribe(["requested"], () => state.overview.photos && renderLabels());
