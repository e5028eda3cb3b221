// Clicks, boxes and brush strokes, in pixels of the full frame. A drag may start in the margin around the frame.
import { $, setCategoryColor } from "./dom.js";
import { submitMaskEdit, getDisplayedFrame } from "./label_actions.js";
import { getDisplayedLabels, state, getCategoryColor, updateState, subscribe } from "./state.js";
import { applyChange } from "./sync.js";

const MIN_DRAG_DISTANCE = 6; // screen pixels; a shorter move is a click
const DOUBLE_CLICK_INTERVAL = 400; // milliseconds
const MARKER_RADIUS = 9; // screen pixels
const viewport = $("viewport");
const cursor = createShape("circle");
let gesture = null;
let lastClick = null;

const isPaintTool = () => state.tool === "brush" || state.tool === "erase";
/** Frame pixels per screen pixel. */
const getScale = () => state.displayed.metadata.size[0] / viewport.getBoundingClientRect().width;
const getDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

function createShape(tag) {
  return document.createElementNS("http://www.w3.org/2000/svg", tag);
}

function updateShape(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (!node.isConnected) $("gesture-layer").append(node);
}

function getFramePoint(event) {
  const { left, top } = viewport.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top].map((offset) => offset * getScale());
}

function getBox(points) {
  const clampPoint = (point) =>
    point.map((value, axis) => Math.min(Math.max(value, 0), state.displayed.metadata.size[axis]));
  const [[x, y], [toX, toY]] = [points[0], points.at(-1)].map(clampPoint);
  return [Math.min(x, toX), Math.min(y, toY), Math.abs(toX - x), Math.abs(toY - y)];
}

function beginGesture(event) {
  if (gesture) return cancelGesture(); // a second finger
  if (!state.displayed || (event.button !== 0 && event.button !== 2)) return;
  updateState({ masks: true }); // so that the edit is visible
  const displayed = getDisplayedFrame();
  if (!displayed) return;
  const isNegative = state.tool === "exclude" || state.tool === "erase" || event.button === 2 || event.altKey;
  const radius = isPaintTool() ? $("radius").value * getScale() : null;
  const node = setCategoryColor(
    createShape(radius ? "polyline" : "rect"),
    isNegative ? "#000" : getCategoryColor(state.category),
  );
  gesture = { displayed, present: !isNegative, radius, node, start: event, points: [getFramePoint(event)] };
  $("stage").setPointerCapture(event.pointerId);
  updateGesture(event);
}

function updateGesture(event) {
  if (!state.displayed) return;
  const point = getFramePoint(event);
  isPaintTool()
    ? updateShape(cursor, { cx: point[0], cy: point[1], r: $("radius").value * getScale() })
    : cursor.remove();
  if (!gesture) return;
  const { node, points, radius } = gesture;
  points.push(point);
  const [x, y, width, height] = getBox(points);
  updateShape(node, radius ? { points: points.join(" "), "stroke-width": 2 * radius } : { x, y, width, height });
}

async function finishGesture(event) {
  if (!gesture) return;
  const { displayed, present, radius, node, start, points } = gesture;
  gesture = null;
  if (radius) await submitMaskEdit("stroke", displayed, { present, radius, points });
  else if (getDistance(start, event) >= MIN_DRAG_DISTANCE) {
    const box = getBox(points);
    if (box[2] && box[3]) await submitMaskEdit("prompt", displayed, { present, box });
  } else if (!isDoubleClick(event) && isInsideFrame(points[0])) {
    const [[x, y], halfSize] = [points[0], 3 * getScale()];
    const marker = present && findClickMarker(x, y);
    updateShape(node, { x: x - halfSize, y: y - halfSize, width: 2 * halfSize, height: 2 * halfSize });
    await (marker
      ? applyChange("remove-label", { id: marker.id })
      : submitMaskEdit("prompt", displayed, { present, click: [x, y] }));
  }
  setTimeout(() => node.remove(), 120); // the new mask is loading
}

const isInsideFrame = (point) =>
  point.every((value, axis) => 0 <= value && value < state.displayed.metadata.size[axis]);

/** Return the selected category's click whose marker is at this point. Clicking a marker takes its click back. */
function findClickMarker(x, y) {
  return getDisplayedLabels().find(
    ({ click, category }) =>
      click && category === state.category && Math.hypot(click[0] - x, click[1] - y) < MARKER_RADIUS * getScale(),
  );
}

function isDoubleClick(event) {
  const previous = lastClick;
  lastClick = event;
  return (
    previous &&
    event.timeStamp - previous.timeStamp < DOUBLE_CLICK_INTERVAL &&
    getDistance(previous, event) < MIN_DRAG_DISTANCE
  );
}

export function cancelGesture() {
  gesture?.node.remove();
  gesture = null;
}

export const selectTool = (tool) => updateState({ tool });

let gestureFrameKey = null; // the frame that the gesture layer belongs to

subscribe(["displayed"], () => {
  const { version, frame, metadata } = state.displayed ?? {};
  if (gestureFrameKey === `${version} ${frame}`) return;
  gestureFrameKey = `${version} ${frame}`;
  cancelGesture();
  $("gesture-layer").replaceChildren();
  if (metadata) $("gesture-layer").setAttribute("viewBox", `0 0 ${metadata.size.join(" ")}`);
});
subscribe(["tool", "overview"], () => {
  for (const button of $("tools").children) button.ariaPressed = button.dataset.tool === state.tool;
  $("radius").hidden = !isPaintTool();
  cursor.remove();
});
for (const button of $("tools").children) button.onclick = () => selectTool(button.dataset.tool);
Object.assign($("stage"), {
  onpointerdown: beginGesture,
  onpointermove: updateGesture,
  onpointerup: finishGesture,
  onpointercancel: cancelGesture,
  onpointerleave: () => cursor.remove(),
  oncontextmenu: (event) => event.preventDefault(),
});
