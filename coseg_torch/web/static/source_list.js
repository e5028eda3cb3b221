// The list of videos or photos, and its filter.
import {
  $,
  getThemeColor,
  formatCount,
  createElement,
  makeCurrent,
  getPresenceSymbol,
  getPresenceClass,
} from "./dom.js";
import { getFilteredRows, openRow, rowContains } from "./navigation.js";
import { state, getCategoryColor, updateState, findVideo, subscribe } from "./state.js";
import { createThumbnail } from "./thumbnails.js";

let buttons = new Map(); // a row's name and version -> its button, kept so that the list never flickers

function createRowButton(row) {
  const parts = [createElement("span", {}, row.name), createElement("small"), createElement("canvas", { height: 1 })];
  const button = createElement(
    "button",
    { className: "frame-link" },
    createThumbnail({ video: row.video, frame: row.poster }),
    ...parts,
  );
  button.onclick = () => openRow(button.row);
  return button;
}

function renderPresence(canvas, presence, [presentColor, absentColor]) {
  canvas.width = presence.length;
  const context = canvas.getContext("2d");
  presence.forEach((fraction, x) => {
    context.fillStyle = fraction ? presentColor : absentColor;
    context.globalAlpha = fraction ? 0.3 + 0.7 * fraction : 1;
    context.fillRect(x, 0, 1, 1);
  });
}

function renderRows() {
  const { rows, photos } = state.overview;
  const [previous, colors] = [buttons, [getCategoryColor(state.category), getThemeColor("line")]];
  buttons = new Map();
  for (const row of rows) {
    const { version, frames } = findVideo(row.video);
    const button = Object.assign(previous.get(`${version} ${row.name}`) ?? createRowButton(row), { row });
    buttons.set(`${version} ${row.name}`, button);
    const counters = [true, false].flatMap((present, kind) =>
      row.labelCounts[kind]
        ? createElement(
            "b",
            { className: getPresenceClass(present) },
            `${getPresenceSymbol(present)}${row.labelCounts[kind]}`,
          )
        : [],
    );
    button.querySelector("small").replaceChildren(photos ? "" : formatCount(frames, "frame"), ...counters);
    renderPresence(button.querySelector("canvas"), row.presence[state.category] ?? [], colors);
  }
  if (String([...buttons.keys()]) !== String([...previous.keys()])) $("rows").replaceChildren(...buttons.values());
  $("filter").placeholder = `Filter ${formatCount(rows.length, photos ? "photo" : "video")}`;
}

function renderFilter() {
  const listed = new Set(getFilteredRows());
  for (const button of buttons.values()) button.hidden = !listed.has(button.row);
  if ($("filter").value !== state.filter) $("filter").value = state.filter;
}

function renderSkipped() {
  const { skipped } = state.overview;
  $("skipped").hidden = !skipped.length;
  $("skipped").firstChild.textContent = `${formatCount(skipped.length, "file")} skipped or cut short`;
  $("skipped").lastChild.replaceChildren(...skipped.map((text) => createElement("li", {}, text)));
}

subscribe(["overview", "category"], renderRows);
subscribe(["overview", "filter"], renderFilter);
subscribe(["overview"], renderSkipped);
subscribe(["overview", "requested"], () =>
  makeCurrent(
    $("rows"),
    [...buttons.values()].find(({ row }) => rowContains(row, state.requested)),
  ),
);
$("filter").oninput = () => updateState({ filter: $("filter").value });
$("filter").addEventListener("keydown", ({ key }) => key === "Enter" && $("filter").blur());
