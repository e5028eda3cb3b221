// The export dialog. It offers each format's own options, and shows what the export would contain.
import { fetchJson, postJson } from "./api.js";
import { $, createElement, formatCount, showDialog } from "./dom.js";
import { reportErrors } from "./errors.js";
import { submitChange } from "./sync.js";

const PREVIEW_DELAY = 250; // milliseconds after the last keystroke
const SPLIT_TITLES = { train: "Training", val: "Validation", all: "Total" };
const dialog = $("export-dialog");
const fields = dialog.querySelector("form").elements;
const optionFields = [...$("export-options").querySelectorAll("input")];
let formats = null;
let proposedPath = ""; // replaced for another format, unless the user has changed it
let previewTimer = null;
let latestRequest = null;

function renderOptions(resetValues) {
  const { options, path } = formats[fields.format.value];
  for (const field of optionFields) {
    field.disabled = field.closest("label").hidden = !(field.name in options);
    field.placeholder = options[field.name] ?? "automatic";
    if (resetValues)
      Object.assign(field, field.type === "checkbox" ? { checked: !!options[field.name] } : { value: "" });
  }
  if (fields.path.value === proposedPath) fields.path.value = proposedPath = path;
}

/** An option that the user has left at its default is omitted. */
function buildRequest() {
  const defaults = formats[fields.format.value].options;
  const getValue = ({ type, name, checked, value }) =>
    type === "checkbox" ? (checked === !!defaults[name] ? undefined : checked) : value ? +value : undefined;
  const options = optionFields.filter((field) => !field.disabled).map((field) => [field.name, getValue(field)]);
  return { format: fields.format.value, path: fields.path.value, options: Object.fromEntries(options) };
}

function createRow(tag, title, cells) {
  return createElement("tr", {}, createElement("th", {}, title), ...cells.map((cell) => createElement(tag, {}, cell)));
}

function renderCounts({ splits, left_out: leftOut, notes, unit }) {
  const columns = Object.values(splits);
  const categories = new Set(columns.flatMap((split) => Object.keys(split.categories)));
  const formatCells = (getCount) => columns.map((split) => (getCount(split) ?? 0).toLocaleString("en"));
  const table = createElement(
    "table",
    {},
    createRow(
      "th",
      "",
      Object.keys(splits).map((name) => SPLIT_TITLES[name] ?? name),
    ),
    createRow(
      "td",
      "Images",
      formatCells((split) => split.images),
    ),
    createRow(
      "td",
      "Background images",
      formatCells((split) => split.background),
    ),
    ...[...categories].map((name) =>
      createRow(
        "td",
        `${name} objects`,
        formatCells((split) => split.categories[name]?.objects),
      ),
    ),
  );
  const omissions = Object.entries(leftOut).map(([cause, count]) => `${formatCount(count, unit)} ${cause}`);
  const omitted = omissions.length
    ? [createElement("p", { className: "dim" }, `Left out: ${omissions.join("; ")}.`)]
    : [];
  $("export-counts").replaceChildren(
    table,
    ...omitted,
    ...notes.map((note) => createElement("p", { className: "warning" }, note)),
  );
}

async function loadPreview() {
  const request = (latestRequest = buildRequest());
  const summary = await postJson("preview-export", request).catch((error) => error);
  if (request !== latestRequest) return;
  $("export-counts").ariaBusy = false;
  if (!(summary instanceof Error)) return renderCounts(summary);
  $("export-counts").replaceChildren();
  dialog.querySelector(".error").textContent = summary.message;
}

function schedulePreview(delay) {
  latestRequest = null;
  $("export-counts").ariaBusy = true;
  clearTimeout(previewTimer);
  previewTimer = setTimeout(loadPreview, delay);
}

$("export").onclick = async () => {
  const isFirstUse = !formats;
  formats = (await reportErrors("change", () => fetchJson("formats"))) ?? formats;
  if (!formats) return;
  renderOptions(isFirstUse);
  $("export-counts").replaceChildren("Counting…");
  schedulePreview(0);
  showDialog(dialog, () => submitChange("export", buildRequest()));
};
dialog.addEventListener("input", ({ target }) => {
  if (target === fields.format) renderOptions(true);
  schedulePreview(PREVIEW_DELAY);
});
