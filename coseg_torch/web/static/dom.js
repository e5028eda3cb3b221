// DOM and formatting helpers. Names from files only ever become text nodes.

export const $ = (id) => document.getElementById(id);
export const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const getThemeColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const getPresenceSymbol = (present) => (present ? "✓" : "✕");
export const getPresenceClass = (present) => (present ? "yes" : "no");

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Give an element, and its descendants, a category's color. */
export function setCategoryColor(node, color) {
  node.style.setProperty("--category-color", color);
  return node;
}

/** Unchanged text is left alone, so that it stays selected and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Attach an action that a double click triggers only once. */
export function onPress(button, action) {
  button.addEventListener("click", (event) => event.detail < 2 && action(event));
  return button;
}

/** Mark one item of a list as current, and scroll that list alone: `scrollIntoView` would move the whole page. */
export function makeCurrent(list, item) {
  const previous = list.querySelector("[aria-current]");
  if (item === previous) return;
  previous?.removeAttribute("aria-current");
  if (!item) return;
  item.ariaCurrent = true;
  const clampScroll = (scroll, start, size, viewportSize) =>
    Math.min(start, Math.max(scroll, start + size - viewportSize));
  list.scrollTo(
    clampScroll(list.scrollLeft, item.offsetLeft, item.offsetWidth, list.clientWidth),
    clampScroll(list.scrollTop, item.offsetTop, item.offsetHeight, list.clientHeight),
  );
}

/** Show a dialog until `onSubmit(button)` succeeds. An error appears inside it, until the next keystroke. */
export function showDialog(dialog, onSubmit) {
  const [form, message] = [dialog.querySelector("form"), dialog.querySelector(".error")];
  const clearMessage = () => (message.textContent = "");
  form.oninput = clearMessage;
  form.onsubmit = async (event) => {
    event.preventDefault();
    const button = event.submitter;
    button.disabled = true;
    await onSubmit(button).then(
      () => dialog.close(),
      (error) => (message.textContent = error.message),
    );
    button.disabled = false;
  };
  dialog.querySelector(".close").onclick = () => dialog.close();
  clearMessage();
  document.activeElement?.blur(); // closing would return the focus to the opening button, and Space would press it
  dialog.showModal();
}
