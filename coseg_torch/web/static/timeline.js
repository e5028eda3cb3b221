// The bar under the frame: where the category was found, its score, the cuts and the labels.
import { $, getThemeColor } from "./dom.js";
import { getLastFrameIndex } from "./navigation.js";
import { state, getCategoryColor, subscribe } from "./state.js";

const canvas = $("timeline");

function renderTimeline() {
  if (!state.overview) return;
  const [width, height, last] = [canvas.clientWidth, canvas.clientHeight, getLastFrameIndex()];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const x = (frame) => 1.5 + ((width - 3) * frame) / Math.max(1, last); // where the scrubber's thumb stands
  const drawPath = (method, style, trace) => {
    context.fillStyle = context.strokeStyle = style;
    context.beginPath();
    trace();
    context[method]();
  };
  const presence = [...(state.details?.presence ?? [])];
  const traceSteps = (getY) => {
    presence.forEach(([frame, entry], index) => {
      for (const edge of [frame, presence[index + 1]?.[0] ?? last + 2]) context.lineTo(x(edge - 0.5), getY(entry));
    });
  };
  drawPath("fill", `${getCategoryColor(state.category)}70`, () => {
    context.moveTo(x(-1), height);
    traceSteps(({ present }) => (present ? 0 : height));
    context.lineTo(x(last + 2), height);
  });
  drawPath("stroke", getThemeColor("ink"), () => traceSteps(({ score }) => 3 + (height - 6) * (1 - score)));
  drawPath("fill", getThemeColor("page"), () =>
    state.shots?.cuts?.forEach((cut) => context.rect(x(cut - 0.5) - 1, 0, 2, height)),
  );
  for (const label of state.details?.labels.filter(({ category }) => category === state.category) ?? []) {
    const traceMarker = () =>
      context.roundRect(x(label.first) - 5, height / 2 - 5, x(label.last) - x(label.first) + 10, 10, 5);
    drawPath("fill", getThemeColor(label.present ? "yes" : "no"), traceMarker);
    drawPath("stroke", getThemeColor("page"), traceMarker);
  }
}

subscribe(["details", "shots", "category"], renderTimeline);
subscribe(["requested", "details"], () => {
  const frame = state.requested?.frame ?? 0;
  Object.assign($("scrubber"), { max: Math.max(getLastFrameIndex(), frame), value: frame });
});
new ResizeObserver(renderTimeline).observe(canvas);
