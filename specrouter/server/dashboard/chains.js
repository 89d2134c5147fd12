// The chain that is running, its candidates, and the operator's choice among them.

import { $, arrange, make, round, spell, write } from "./dom.js";
import { Setting } from "./setting.js";

const SHOWN = 7; // Candidates, besides those that are running, pinned or in focus.
const LOOKUPS = {
  ngram: "text from earlier in the same request",
  archive: "text from earlier answers to the same key",
  prediction: "the text that a request sends as its prediction",
};

const setting = new Setting("admin/chain", $("chain-notice"), ({ pin }) => ({ speculation: pin.chain ? { chain: pin.chain } : pin }));
const rows = new Map(); // By chain. Each lasts, so that its button keeps the focus.

function rowOf(chain) {
  const name = spell(chain);
  if (!rows.has(name)) {
    const pin = make("button", { "aria-label": `Pin ${name}` }, "Pin");
    pin.onclick = () => pin.ariaPressed !== "true" && setting.change({ speculation: { chain } });
    rows.set(name, make("tr", {}, make("td", {}, name), make("td"), make("td"), make("td", {}, pin)));
  }
  return rows.get(name);
}

function showCandidates({ active, candidates, pin }) {
  const [running, pinned] = [active.chain, pin === "off" ? active.chain : pin.chain].map((chain) => chain && rowOf(chain));
  const ranked = candidates.map((candidate) => rowOf(candidate.chain));
  for (const row of rows.values()) {
    // A chain of `archive` or `prediction` is no candidate, since few requests can use it.
    const listed = candidates[ranked.indexOf(row)];
    const plan = row === running && (pin.lengths || !listed) ? active : listed;
    const [, lengths, predicted, { firstChild: button }] = row.cells;
    write(lengths, plan?.lengths.join(", "));
    write(predicted, plan && `${round(plan.predicted_speedup)}×`);
    write(button, row === pinned ? "Pinned" : "Pin");
    button.ariaPressed = row === pinned;
    row.classList.toggle("lit", row === running);
  }
  const body = $("candidates");
  const focused = [...body.rows].find((row) => row.contains(document.activeElement));
  // Rows must not change places under a pointer that is about to press one.
  const pointed = matchMedia("(hover: hover)").matches && body.matches(":hover");
  const first = pointed ? body.rows : ranked.slice(0, SHOWN);
  arrange(body, [...new Set([...first, running, pinned, focused])].filter(Boolean));
}

export function showChains(report) {
  const { active, pin } = report;
  const observed = active.observed_ms_per_token;
  const overridden = report.speculation === "off" && pin !== "off";
  write(
    $("active"),
    `${spell(active.chain)}: ${active.reason}.`,
    `Predicted ${round(active.predicted_ms_per_token)} ms a token${observed ? `, observed ${round(observed)}` : ""}.`,
    Object.hasOwn(LOOKUPS, active.chain[0]) && `${active.chain[0]} is a lookup, with no model: it proposes ${LOOKUPS[active.chain[0]]}.`,
  );
  write(
    $("choice"),
    pin.chain ? `${spell(pin.chain)} is pinned, until you press Auto.` : pin === "auto" ? "The planner chooses." : "Speculation is turned off.",
    overridden && "That has no effect while the share is 0%: turn speculation on under Rollout.",
  );
  $("choice").className = overridden ? "caution" : "";
  for (const choice of ["auto", "off"]) $(choice).ariaPressed = pin === choice;
  write($("auto"), pin === "off" ? "Turn speculation on" : "Auto");
  showCandidates(report);
  setting.follow(report);
}

for (const speculation of ["auto", "off"]) $(speculation).onclick = () => setting.change({ speculation });
