// Fetches the requested video's frame count, labels, presence and cuts.
import { sleep } from "./dom.js";
import { reportErrors } from "./errors.js";
import { fetchJson } from "./api.js";
import { state, updateState, findVideo, subscribe } from "./state.js";

const requested = { details: null, shots: null }; // the latest request of each kind, so that a stale response is dropped

async function loadDetails(video) {
  const key = JSON.stringify([video?.name, state.category, state.overview.revision]);
  if (key === requested.details) return;
  requested.details = key;
  if (state.details?.name !== video?.name) updateState({ details: null });
  const { category } = state;
  const details = await reportErrors("details", () => video && fetchJson("video", { video: video.name, category }));
  if (!details || key !== requested.details) return;
  const presence = new Map(details.presence.map(([frame, present, score]) => [frame, { present, score }]));
  updateState({ details: { ...details, presence, category, name: video.name } });
}

async function loadShots(video) {
  if (video?.version === requested.shots?.version) return;
  const request = (requested.shots = { version: video?.version });
  updateState({ shots: null });
  while (video && request === requested.shots && !state.shots?.cuts && !state.overview.photos) {
    const shots = await reportErrors("shots", () => fetchJson("shots", { video: video.name }));
    if (shots && request === requested.shots) updateState({ shots });
    await sleep(shots ? 250 : 2000);
  }
}

subscribe(["requested", "category", "overview"], () => {
  const video = findVideo(state.requested?.video);
  loadDetails(video);
  loadShots(video);
});
