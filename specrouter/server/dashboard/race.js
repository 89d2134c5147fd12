// One prompt, answered with speculation and without.

import { $, fill, make, round, sentence, spell, write } from "./dom.js";
import { Failure, call, chosenModel, events } from "./server.js";

const TOKENS = 96;

let levels = []; // The drafters, cheapest first. Each has a colour.
let picked = false; // Until someone picks a contender, it follows the operator's pin.
let running = null; // Stops the race.
let unanswered = false;

const nameOf = (speculation) => (speculation.chain ? spell(speculation.chain) : speculation);

export function showRace(report, profile, recovered) {
  levels = ["ngram", ...profile.models.slice(0, -1).map((model) => model.name), "archive"];
  write($("race-note"), report.speculation === "off" && "Speculation is off for everyone, so both lanes would run the target alone.");
  if (recovered && unanswered) write($("result"));
  const select = $("contender");
  if (select === document.activeElement) return; // New options would close its list.
  const pinned = report.pin.chain ? [report.pin] : [];
  const chains = report.candidates.map(({ chain }) => ({ chain })).filter(({ chain }) => chain.length > 1);
  const others = chains.filter((each) => nameOf(each) !== nameOf(report.pin)).sort((a, b) => nameOf(a).localeCompare(nameOf(b)));
  const chosen = picked ? nameOf(JSON.parse(select.value)) : nameOf(report.pin);
  const contenders = ["auto", ...pinned, ...others];
  const label = (each) => nameOf(each) + (pinned.includes(each) ? " (pinned)" : "");
  fill(select, contenders.map((each) => make("option", { value: JSON.stringify(each) }, label(each))));
  select.selectedIndex = Math.max(0, contenders.map(nameOf).indexOf(chosen));
}

function coloured(model, text) {
  const level = levels.indexOf(model);
  return make("span", { class: level < 0 ? "" : `level-${level % 6}`, title: model }, text);
}

// It is timed from the request, so the figure holds even if a proxy delivers the stream whole.
async function lane(id, speculation, asked, signal) {
  // With a salt of its own, it gains nothing from the prompts and answers of earlier lanes.
  const cache_salt = crypto.getRandomValues(new Uint32Array(4)).join();
  const body = { ...asked, model: chosenModel, speculation, cache_salt, max_tokens: TOKENS, temperature: 0, stream: true, return_proposers: true };
  const parts = [];
  const began = performance.now();
  let metrics;
  try {
    for await (const event of events(asked.messages ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal })) {
      const fresh = event.choices[0].proposers ?? [];
      parts.push(...fresh);
      metrics = event.metrics?.speculative_decoding ?? metrics;
      $(`${id}-text`).append(...fresh.map((part) => coloured(part.model, part.text)));
      write($(`${id}-time`), `${nameOf(speculation)}: ${parts.length} tokens…`);
    }
  } catch (error) {
    write($(`${id}-time`), `${nameOf(speculation)}: unfinished`);
    throw error;
  }
  const seconds = Math.max(1, performance.now() - began) / 1000;
  write($(`${id}-time`), `${nameOf(speculation)}: ${parts.length} tokens in ${round(seconds)} s, ${round(parts.length / seconds)} a second`);
  return { parts, speed: parts.length / seconds, drafted: metrics.num_draft_tokens, text: parts.map((part) => part.text).join("") };
}

async function race(speculation, prompt, signal) {
  const { chat_template } = await call("tokenizer_info", { signal });
  const asked = chat_template ? { messages: [{ role: "user", content: prompt }] } : { prompt };
  // The lanes take turns: together they would share passes, and each would slow the other.
  const on = await lane("on", speculation, asked, signal);
  $("legend").append("Proposed by: ", ...[...new Set(on.parts.map((part) => part.model))].map((model) => coloured(model, model)));
  const off = await lane("off", "off", asked, signal);
  const verdict = on.text === off.text ? "Identical text" : "The texts differ";
  if (!on.drafted) return `${verdict}. Nothing was drafted, so any difference in speed is noise.`;
  return `${verdict}, at ${round(on.speed / off.speed)}× the speed.`;
}

$("contender").onchange = () => (picked = true);
$("race").onclick = (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort(new Failure("it was stopped", 499));
};
$("play").onsubmit = async (event) => {
  event.preventDefault();
  for (const id of ["on-time", "off-time", "on-text", "off-text", "legend", "result"]) $(id).replaceChildren();
  running = new AbortController();
  unanswered = false;
  write($("race"), "Stop");
  try {
    write($("result"), await race(JSON.parse($("contender").value), $("prompt").value, running.signal));
  } catch (failure) {
    write($("result"), sentence(`the race did not finish: ${failure.message}`));
    unanswered = !failure.status || failure.status >= 500;
  }
  running = null;
  write($("race"), "Race against off");
};
