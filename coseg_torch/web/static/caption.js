// The displayed frame's name, time, badges, prompt markers and tool hint.
import { $, createElement, setText, getPresenceSymbol, setCategoryColor, getPresenceClass } from "./dom.js";
import {
  isSameLocation,
  getDisplayedDetails,
  getDisplayedLabels,
  state,
  getCategoryColor,
  subscribe,
} from "./state.js";

const ORIGIN_TEXTS = {
  user: "✓ Your mask, kept as it is",
  preview: "From your clicks; K keeps it exactly",
  propagated: "Follows your edit in this shot, until the next run",
};

function renderName() {
  const { displayed, overview } = state;
  const { time, stem } = displayed?.metadata ?? {};
  const timestamp =
    typeof time === "number" ? ` · ${Math.floor(time / 60)}:${(time % 60).toFixed(2).padStart(5, "0")}` : "";
  const frames = getDisplayedDetails()?.frames;
  const position = overview.photos
    ? `${displayed?.frame + 1} of ${frames}`
    : `frame ${displayed?.frame} of 0–${frames - 1}${timestamp}`;
  setText($("name"), (overview.photos ? stem : displayed?.video) ?? "");
  setText($("position"), displayed && frames ? position : "");
}

function renderBadges() {
  const { displayed, category, isEditPending } = state;
  const presenceLabel = getDisplayedLabels().find((label) => label.category === category && label.kind === "frames");
  const origin = displayed?.masks?.origin;
  let [text, className] = [ORIGIN_TEXTS[origin], origin === "user" ? "yes" : ""];
  if (!text && presenceLabel)
    [text, className] = [
      `${getPresenceSymbol(presenceLabel.present)} ${category} ${presenceLabel.present ? "present" : "absent"}`,
      getPresenceClass(presenceLabel.present),
    ];
  if (isEditPending || displayed?.masks?.pending) [text, className] = ["Drawing the mask…", ""];
  Object.assign($("label-badge"), { hidden: !text, className, textContent: text ?? "" });
  $("present").ariaPressed = presenceLabel?.present === true;
  $("absent").ariaPressed = presenceLabel?.present === false;
  $("keep").disabled = state.playing || !["preview", "propagated", "result"].includes(origin);
  $("search-similar").disabled = !origin || origin === "none";

  const presenceByFrame = getDisplayedDetails()?.category === category ? getDisplayedDetails().presence : null;
  const presence = presenceByFrame?.get(displayed.frame);
  const finding = presence?.present ? `Run: ${category}, score ${presence.score.toFixed(2)}` : `Run: no ${category}`;
  Object.assign($("presence-badge"), {
    hidden: !presenceByFrame?.size,
    textContent: presence ? finding : "Not analysed",
  });
  const { propagating, propagationError } = displayed?.masks ?? {};
  $("propagation-badge").hidden = !propagating && !propagationError;
  setText($("propagation-badge"), propagating ? "Updating the shot…" : `The shot is not updated: ${propagationError}`);
}

function renderMarkers() {
  const toPercent = (values) =>
    values.map((value, axis) => `${(100 * value) / state.displayed.metadata.size[axis % 2]}%`);
  const markers = getDisplayedLabels().flatMap(({ kind, click, box, present, category }) => {
    if (!state.masks || !(click ?? box)) return [];
    const marker = createElement("div", { className: `${kind} ${present ? "" : "negative"}` }, present ? "+" : "−");
    const [left, top, width, height] = toPercent(click ?? box);
    Object.assign(marker.style, { left, top }, box && { width, height });
    return setCategoryColor(marker, getCategoryColor(category));
  });
  $("markers").replaceChildren(...markers);
}

function renderHint() {
  const { category, tool, displayed, overview } = state;
  const question = overview.suggestions.find(
    (item) => item.question && !item.answered && item.category === category && isSameLocation(item, displayed),
  );
  const hint = {
    select: `Click the ${category}, or drag a box around it. Right-click to remove a part; click a marker to take it back.`,
    exclude: `Click or box something that is no ${category}.`,
    brush: `Paint what belongs to the ${category}.`,
    erase: `Paint away what is no ${category}.`,
  };
  Object.assign($("hint"), { className: question ? "question" : "dim", textContent: question?.question ?? hint[tool] });
}

subscribe(["displayed", "details"], renderName);
subscribe(["displayed", "details", "category", "isEditPending", "playing"], renderBadges);
subscribe(["displayed", "details", "masks"], renderMarkers);
subscribe(["displayed", "overview", "category", "tool"], renderHint);
