// The wheel zooms the frame about the pointer. Opening another video or photo resets the zoom.
import { $ } from "./dom.js";
import { state, subscribe } from "./state.js";

const MAX_ZOOM = 12;
const ZOOM_RATE = 0.003; // per pixel of wheel travel
const viewport = $("viewport");
let view = { zoom: 1, x: 0, y: 0 };
let zoomedSource = null;

function setView(zoom, x, y) {
  const clampShift = (shift, length) => Math.min(0, Math.max(shift, length * (1 - zoom)));
  view = { zoom, x: clampShift(x, viewport.offsetWidth), y: clampShift(y, viewport.offsetHeight) };
  viewport.style.transform = `translate(${view.x}px, ${view.y}px) scale(${zoom})`;
  viewport.style.setProperty("--zoom", zoom);
}

viewport.onwheel = (event) => {
  const zoom = Math.min(MAX_ZOOM, Math.max(1, view.zoom * Math.exp(-event.deltaY * ZOOM_RATE)));
  if (zoom === 1 && view.zoom === 1) return; // let the page scroll
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  const growth = zoom / view.zoom - 1;
  setView(zoom, view.x - (event.clientX - left) * growth, view.y - (event.clientY - top) * growth);
};

subscribe(["displayed"], () => {
  const source = state.overview.photos ? state.displayed?.frame : state.displayed?.video;
  if (source !== zoomedSource) setView(1, 0, 0);
  zoomedSource = source;
});
