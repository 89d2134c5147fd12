// The rollout's settings, and the comparison of its two arms.

import { $, fill, make, round, write } from "./dom.js";
import { Setting } from "./setting.js";

const FIELDS = ["share", "audit", "guard"];
const SPREADS = {
  "First token, ms: p50 / p95 / p99": "time_to_first_token_ms",
  "Between tokens, ms: p50 / p95 / p99": "time_between_tokens_ms",
};
const FIGURES = {
  "Tokens a second": "tokens_per_second",
  "… without the other arm's drafting": "unshared_tokens_per_second",
  "Compute seconds per 1,000 tokens": "compute_seconds_per_1000_tokens",
};

let inForce;
// Only these fields are left to whoever is typing, and only these are sent: the guard may change the others.
const edited = new Set();
const setting = new Setting("admin/rollout", $("rollout-notice"), (report) => {
  inForce = report;
  return Object.fromEntries(FIELDS.map((name) => [name, report[name]]));
});

const percent = (share) => String(+(100 * share).toPrecision(12));
const typed = (name) => (name === "guard" ? $(name).checked : $(name).value / 100);
const row = (...values) => make("tr", {}, ...values.map((value) => make("td", {}, value)));
const withInterval = (f, unit = "") => (f ? round(f.value) + unit + (f.low === null ? "" : ` (${round(f.low)}–${round(f.high)})`) : "");

function showFields() {
  for (const name of FIELDS.filter((each) => !edited.has(each))) {
    if (name === "guard") $(name).checked = inForce.guard;
    else if ($(name).value !== percent(inForce[name])) $(name).value = percent(inForce[name]);
  }
  $("resume").hidden = inForce.share > 0;
  write($("edited"), edited.size && `Not applied yet. Now ${percent(inForce.share)}% speculate.`);
}

export function showRollout(rollout) {
  setting.follow(rollout);
  showFields();
  const arms = Object.values(rollout.arms);
  const spread = (arm, name) => (arm[`${name}_p50`] ? [50, 95, 99].map((p) => round(arm[`${name}_p${p}`].value)).join(" / ") : "");
  fill($("arms"), [
    row("Requests", ...arms.map((arm) => arm.requests)),
    ...Object.entries(SPREADS).map(([label, name]) => row(label, ...arms.map((arm) => spread(arm, name)))),
    ...Object.entries(FIGURES).map(([label, name]) => row(label, ...arms.map((arm) => withInterval(arm[name])))),
  ]);
  write($("since"), new Date(1000 * rollout.compared_since).toLocaleString([], { hourCycle: "h23" }));
  const { checked, differed } = rollout.audits;
  write(
    $("comparison"),
    rollout.speedup && `Speculative against baseline: ${withInterval(rollout.speedup, "×")}.`,
    checked && `Answers audited: ${checked}, of which ${differed} differed.`,
  );
  $("comparison").className = differed ? "fault" : "";
}

$("resume").onclick = () => setting.change({ share: 1 });
$("rollout").oninput = (event) => {
  edited.add(event.target.id);
  showFields();
};
$("rollout").onsubmit = async (event) => {
  event.preventDefault();
  const sent = [...edited].map((name) => [name, typed(name)]);
  if (!sent.length) return;
  await setting.change(Object.fromEntries(sent));
  for (const [name, value] of sent) if (typed(name) === value) edited.delete(name);
  showFields();
};
