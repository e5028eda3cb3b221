// The category bar, and the dialog that adds, edits, merges and removes a category.
import { $, createElement, setCategoryColor, showDialog } from "./dom.js";
import { findCategory, state, subscribe, updateState } from "./state.js";
import { applyChange, submitChange } from "./sync.js";

const dialog = $("category-dialog");
const fields = dialog.querySelector("form").elements;

/** `old` is the category to edit; without it, one is added. */
function openCategoryDialog(old) {
  const { categories, hasCategories, canSearch } = state.overview;
  const others = categories.map(({ name }) => name).filter((name) => name !== old);
  dialog.querySelector("h2").textContent = old ? `Edit ${old}` : "New category";
  fields.category.value = old ?? "";
  fields.query.value = findCategory(old)?.query ?? "";
  fields.query.closest("label").hidden = !canSearch;
  fields.target.replaceChildren(...others.map((name) => createElement("option", { value: name }, name)));
  $("merge-controls").hidden = !old || !others.length;
  $("remove-category").hidden = !old || !hasCategories;
  showDialog(dialog, (button) => {
    if (button.id === "merge-categories") return submitChange(button.id, { source: old, target: fields.target.value });
    if (button.id === "remove-category") return submitChange(button.id, { name: old });
    return submitChange("category", { name: fields.category.value, old, query: fields.query.value });
  });
  fields.category.select();
}

export function selectCategory(index) {
  const category = state.overview.categories[index]?.name;
  if (category) updateState({ category, categoryChoice: {} });
}

function createChip({ name, color, query }, index) {
  const isSelected = name === (state.tab === "search" && state.search ? state.search.category : state.category);
  const title = query ? `A run also searches for “${query}”` : "";
  const properties = { ariaPressed: isSelected, title, onclick: () => selectCategory(index) };
  const parts = [createElement("button", properties, createElement("span", { className: "swatch" }), name)];
  if (isSelected) {
    const editProperties = {
      className: "quiet edit",
      title: "Rename, merge or remove",
      onclick: () => openCategoryDialog(name),
    };
    parts.push(createElement("button", editProperties, "Edit"));
  }
  return setCategoryColor(createElement("div", { className: "joined" }, ...parts), color);
}

function renderCategories() {
  $("categories").replaceChildren(...state.overview.categories.map(createChip));
  $("instances").checked = state.overview.instances;
}

subscribe(["overview", "category", "tab", "search"], renderCategories);
$("add-category").onclick = () => openCategoryDialog();
$("instances").onchange = () => applyChange("instances", { instances: $("instances").checked });
