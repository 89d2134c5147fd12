// Keeps the page in step with the server, and says so when it is not.

import { showChains } from "./chains.js";
import { drawPool, drawSeries } from "./charts.js";
import { $, clock, round, sentence, write } from "./dom.js";
import { askForKey, letIn, onKey } from "./login.js";
import { showModels } from "./models.js";
import { showRace } from "./race.js";
import { showRollout } from "./rollout.js";
import { Failure, call } from "./server.js";

const REPORTS = ["chain", "profile", "slo", "rollout"];
const EVERY_MS = 2000;
const LATE_MS = 5000; // Reports wait for the engine's round, so a late one is still awaited.

const main = document.querySelector("main");
let shown = null; // The reports on screen, and when they came.
let asking = new AbortController();
let timer;

function showZone(zone, reason) {
  $("zone").className = zone;
  write($("zone"), zone);
  write($("reason"), reason);
}

function draw() {
  if (!shown) return;
  drawPool($("pool"), shown.profile, shown.chain);
  drawSeries($("speed"), shown.slo.history, "tokens_per_second");
  drawSeries($("acceptance"), shown.slo.history, "acceptance", 1);
}

function show(chain, profile, slo, rollout) {
  const recovered = main.classList.contains("stale");
  shown = { chain, profile, slo, at: Date.now() };
  main.hidden = false;
  main.classList.remove("stale");
  letIn();
  showZone(slo.zone, slo.reason);
  write($("problem"));
  write(
    $("alerts"),
    rollout.guard_tripped && "The guard has turned speculation off. To turn it on, raise the share under Rollout.",
    slo.replicas_down && `Replicas that are down: ${slo.replicas_down}.`,
    ...slo.drift.map((d) => `Drift: ${d.drafter} → ${d.verifier} has fallen from ${round(d.reference)} to ${round(d.acceptance)}.`),
  );
  write($("temperature"), String(chain.conditions.temperature));
  draw();
  showChains(chain);
  showRollout(rollout);
  showRace(chain, profile, recovered);
}

// Watching a model must not load it, or an open page would push out the models that are in use.
function showAbsent(pool) {
  shown = null;
  main.hidden = true;
  letIn();
  showZone(pool?.state ?? "idle", pool ? `${pool.name} has figures only while it is loaded.` : "Choose a model that generates text.");
  write($("problem"));
  write($("alerts"));
}

function showFailure(failure) {
  const locked = failure.status === 401 || failure.status === 403;
  if (locked) [shown, $("models").hidden] = [null, true];
  main.hidden = !shown;
  main.classList.add("stale");
  showZone(locked ? "locked" : "offline");
  write($("alerts"));
  if (failure.status === 401) return askForKey(failure);
  write($("problem"), sentence(failure.message), shown && `The figures below are from ${clock(shown.at)}.`, !locked && "Trying again.");
}

// A new refresh ends the one before, whose late answer would undo what this one shows.
async function refresh() {
  asking.abort();
  const { signal } = (asking = new AbortController());
  clearTimeout(timer);
  timer = setTimeout(showFailure, LATE_MS, new Failure("the server is not answering"));
  let again = true;
  try {
    const pool = showModels((await call("admin/models", { signal })).models);
    if (pool?.state === "loaded") show(...(await Promise.all(REPORTS.map((name) => call(`admin/${name}`, { signal })))));
    else showAbsent(pool);
  } catch (failure) {
    if (signal.aborted) return;
    showFailure(failure);
    again = failure.status !== 401; // Only a new key can help, and each refusal is a line in the log.
  }
  clearTimeout(timer);
  if (again) timer = setTimeout(refresh, EVERY_MS);
}

// A double click is one press. Its second half would meet a button that the first has changed or moved.
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

$("load").onclick = () => {
  // Any route that needs the model will do. The page follows the load, however long that takes.
  call("tokenizer_info").catch((failure) => failure.status && write($("load-notice"), sentence(failure.message)));
  setTimeout(refresh, 200);
};
onKey(refresh);
main.addEventListener("click", ignoreRepeat, { capture: true });
addEventListener("steered", refresh);
addEventListener("resize", draw);
document.addEventListener("visibilitychange", () => !document.hidden && shown && refresh()); // A hidden tab's timers are slowed.
refresh();
