// HTTP requests. Every URL is relative, and so carries the secret in the page's URL.
import { clearError } from "./errors.js";

const createConnectionError = (message) => Object.assign(new Error(message), { cause: "connection" });

async function sendRequest(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw createConnectionError("coseg review does not answer. Start it again in the terminal; your labels are saved.");
  });
  if (response.status === 403)
    throw createConnectionError("coseg review was started again. Open the new URL that it printed.");
  clearError("connection");
  if (response.ok) return response;
  throw new Error((await response.json().catch(() => ({}))).detail ?? response.statusText);
}

const sendGet = (route, query = {}) => sendRequest(`${route}?${new URLSearchParams(query)}`);

export const fetchJson = async (route, query) => (await sendGet(route, query)).json();

/** Fetch an image and its metadata. */
export async function fetchImage(route, query) {
  const response = await sendGet(route, query);
  return { blob: await response.blob(), metadata: JSON.parse(response.headers.get("Coseg-Metadata")) };
}

export async function postJson(route, body = {}) {
  const options = { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return (await sendRequest(route, options)).json();
}
