// The status bar: starting and cancelling a run, its progress, and whether the result is up to date.
import { $, formatCount, onPress, setText } from "./dom.js";
import { saveSearchWord } from "./search_tab.js";
import { state, subscribe } from "./state.js";
import { applyChange } from "./sync.js";

function formatRemainingTime(seconds) {
  if (seconds === null) return "";
  if (seconds >= 5400) return ` · about ${(seconds / 3600).toFixed(1)} h left`;
  if (seconds >= 90) return ` · about ${Math.round(seconds / 60)} min left`;
  return ` · about ${Math.max(5, 5 * Math.round(seconds / 5))} s left`;
}

function describeNextStep() {
  const { labelCount, hasTarget, canSearch } = state.overview;
  const saved = labelCount ? `${formatCount(labelCount, "label")} saved. ` : "";
  if (hasTarget) return `${saved}Run when you are ready.`;
  return `${saved}${canSearch ? "Type what to find, or click" : "Click"} your object. Otherwise a run guesses it.`;
}

function getMessage() {
  const { task, loading, overview } = state;
  if (task.state === "running") return task.stage + formatRemainingTime(task.remaining);
  if (loading) return "Loading the result…";
  return task.message || (overview.result ? (overview.result.outdated ?? overview.result.summary) : describeNextStep());
}

function renderStatus() {
  const { task, loading } = state;
  const { result, rows } = state.overview;
  const [isRunning, isCurrent] = [task.state === "running", result && !result.outdated];
  setText($("message"), getMessage());
  $("message").className = task.state === "failed" && task.message ? "error" : "";
  $("dismiss").hidden = !task.message;
  $("match").hidden = !result || loading;
  $("match").className = `pill ${isCurrent ? "yes" : "no"}`;
  $("match").title = result?.outdated ?? "The result matches the labels, the categories, the inputs and the options.";
  setText($("match"), isCurrent ? "Up to date" : "Out of date");
  task.fraction ? ($("progress").value = task.fraction) : $("progress").removeAttribute("value");
  $("progress").hidden = $("cancel").hidden = !isRunning;
  $("report").ariaDisabled = !result;
  Object.assign($("export"), { disabled: !result || isRunning, className: isCurrent ? "primary" : "" });
  Object.assign($("run"), { disabled: isRunning || !rows.length, className: isCurrent ? "" : "primary" });
  setText($("run"), result ? "Run again" : "Run");
}

subscribe(["task", "loading", "overview"], renderStatus);
onPress($("run"), async () => (await saveSearchWord()) && applyChange("run"));
onPress($("cancel"), () => applyChange("cancel"));
onPress($("dismiss"), () => applyChange("dismiss"));
