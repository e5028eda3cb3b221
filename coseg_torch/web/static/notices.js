// Notices that persist until the files change, such as labels that are set aside.
import { $, createElement, onPress } from "./dom.js";
import { state, subscribe } from "./state.js";
import { applyChange } from "./sync.js";

let renderedKey = null;

function createNotice({ text, missing, target }) {
  const parts = [createElement("span", {}, text)];
  if (target !== undefined) {
    const options = state.overview.rows.map(({ name }) =>
      createElement("option", { value: name, selected: name === target }, name),
    );
    const menu = createElement(
      "select",
      { ariaLabel: "Where they belong" },
      createElement("option", { value: "" }, "Choose…"),
      ...options,
    );
    const reattach = () => menu.value && applyChange("reattach", { missing, target: menu.value });
    parts.push(menu, onPress(createElement("button", {}, "Use them there"), reattach));
  }
  const node = createElement(
    "div",
    {},
    ...parts,
    createElement("button", { onclick: () => (node.hidden = true) }, "Hide"),
  );
  return node;
}

subscribe(["overview"], () => {
  const { notices, rows } = state.overview;
  const key = JSON.stringify([notices, rows.map(({ name }) => name)]);
  if (key !== renderedKey) $("notices").replaceChildren(...notices.map(createNotice));
  renderedKey = key;
});
