// Thumbnails load only while visible, and two at a time, so that the displayed frame never queues behind them.
import { createElement } from "./dom.js";
import { fetchImage } from "./api.js";
import { findVideo } from "./state.js";

const MAX_CONCURRENT_REQUESTS = 2;
const CACHE_SIZE = 2000;
const waiting = new Set();
const cache = new Map();
let requestCount = 0;

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) isIntersecting ? waiting.add(target) : waiting.delete(target);
  loadNext();
});

function cacheThumbnail(key, blob) {
  cache.set(key, URL.createObjectURL(blob));
  if (cache.size <= CACHE_SIZE) return;
  const [[oldest, url]] = cache;
  URL.revokeObjectURL(url);
  cache.delete(oldest);
}

async function loadNext() {
  if (requestCount === MAX_CONCURRENT_REQUESTS || !waiting.size) return;
  const [image] = waiting;
  waiting.delete(image);
  visibilityObserver.unobserve(image);
  requestCount++;
  loadNext();
  try {
    const key = JSON.stringify(image.query);
    if (image.isConnected && !cache.has(key)) cacheThumbnail(key, (await fetchImage("thumbnail", image.query)).blob);
    if (cache.has(key)) image.src = cache.get(key);
  } catch {
    // It stays black; opening the frame shows why.
  }
  requestCount--;
  loadNext();
}

/** With `masks`, which names a category and a track, the image shows that object. */
export function createThumbnail({ video, frame }, masks = {}) {
  const query = { video, version: findVideo(video).version, frame, ...masks };
  const image = createElement("img", { alt: "", query, draggable: false });
  const cachedUrl = cache.get(JSON.stringify(query));
  cachedUrl ? (image.src = cachedUrl) : visibilityObserver.observe(image);
  return image;
}
