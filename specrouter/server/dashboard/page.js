import { drawPool, drawSeries, make, round } from "./charts.js";

const $ = (id) => document.getElementById(id);
const FIGURES = {
  "Tokens a second": "tokens_per_second",
  "… without the other arm's drafting": "unshared_tokens_per_second",
  "Compute seconds per 1,000 tokens": "compute_seconds_per_1000_tokens",
};
let levels = []; // The drafters, cheapest first.
let shownSettings = "";
let shownDecision = "";
let refusal = ""; // Of the operator's last change.

async function call(path, method = "GET", body = undefined) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method, headers, body: JSON.stringify(body) });
  if (response.status === 401) $("login").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function change(path, body) {
  refusal = await call(path, "PUT", body).then(
    async (response) => (await response.json()).warning ?? "",
    (error) => error.message,
  );
  await refresh();
}

const row = (cell, ...values) => make("tr", {}, ...values.map((value) => make(cell, {}, value)));
const withInterval = (f) => (f ? round(f.value) + (f.low === null ? "" : ` (${round(f.low)}–${round(f.high)})`) : "");

function showChains(report) {
  const { active } = report;
  const observed = active.observed_ms_per_token;
  $("active").textContent =
    `${active.chain.join(" → ")}: ${active.reason}. Predicted ${round(active.predicted_ms_per_token)} ms a token` +
    (observed ? `, observed ${round(observed)}.` : ".");
  $("auto").disabled = report.speculation === "auto";
  $("off").disabled = report.speculation === "off";
  // Rows must not change places under a pointer that is about to press one.
  const decision = report.speculation === "auto" ? "auto" : active.chain.join();
  if ($("candidates").matches(":hover") && decision === shownDecision) return;
  shownDecision = decision;
  const rows = report.candidates.slice(0, 7).map((candidate) => {
    const { chain, lengths } = candidate;
    const pin = make("button", { "aria-label": `Pin ${chain.join(" → ")}` }, "Pin");
    pin.onclick = () => change("admin/chain", { speculation: { chain } });
    const line = row("td", chain.join(" → "), lengths.join(", "), `${round(candidate.predicted_speedup)}×`, pin);
    line.classList.toggle("lit", chain.join() === active.chain.join());
    return line;
  });
  $("candidates").replaceChildren(row("th", "Chain", "Lengths", "Predicted", ""), ...rows);
}

function showSlo(slo) {
  $("zone").textContent = $("zone").className = slo.zone;
  $("reason").textContent = slo.reason;
  $("drift").textContent = slo.drift
    .map((d) => `Drift: ${d.drafter} → ${d.verifier} has fallen from ${round(d.reference)} to ${round(d.acceptance)}.`)
    .join(" ");
  drawSeries($("speed"), slo.history, "tokens_per_second");
  drawSeries($("acceptance"), slo.history, "acceptance", 1);
}

function showRollout(rollout) {
  const settings = [rollout.share, rollout.audit, rollout.guard].join();
  if (settings !== shownSettings) {
    shownSettings = settings; // Otherwise the fields are left to whoever is typing.
    for (const name of ["share", "audit"]) $(name).value = +(100 * rollout[name]).toFixed(4);
    $("guard").checked = rollout.guard;
  }
  const arms = Object.values(rollout.arms);
  const spread = (name) =>
    arms.map((arm) => (arm[`${name}_p50`] ? [50, 95, 99].map((p) => round(arm[`${name}_p${p}`].value)).join(" / ") : ""));
  $("arms").replaceChildren(
    row("th", "", "Speculative", "Baseline"),
    row("td", "Requests", ...arms.map((arm) => arm.requests)),
    row("td", "First token, ms: p50 / p95 / p99", ...spread("time_to_first_token_ms")),
    row("td", "Between tokens, ms: p50 / p95 / p99", ...spread("time_between_tokens_ms")),
    ...Object.entries(FIGURES).map(([label, name]) => row("td", label, ...arms.map((arm) => withInterval(arm[name])))),
  );
  const { checked, differed } = rollout.audits;
  $("comparison").textContent = [
    rollout.speedup && `Speed-up: ${withInterval(rollout.speedup)}.`,
    checked && `Audited ${checked} answers, and ${differed} differed.`,
    rollout.guard_tripped && "The guard has turned speculation off.",
  ].filter(Boolean).join(" ");
}

async function refresh() {
  try {
    const paths = ["chain", "profile", "slo", "rollout"];
    const [chain, profile, slo, rollout] = await Promise.all(paths.map(async (p) => (await call(`admin/${p}`)).json()));
    $("login").hidden = true;
    $("problem").textContent = refusal;
    levels = ["ngram", ...profile.models.slice(0, -1).map((model) => model.name), "archive"];
    drawPool($("pool"), profile, chain);
    showChains(chain);
    showSlo(slo);
    showRollout(rollout);
  } catch (error) {
    $("problem").textContent = error.message;
    $("zone").textContent = $("zone").className = "unknown";
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const pieces = (rest + part.value).split("\n\n");
    rest = pieces.pop();
    for (const piece of pieces.filter((each) => each !== "data: [DONE]")) {
      const event = JSON.parse(piece.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event.choices[0];
    }
  }
}

function coloured(model, text) {
  const level = levels.indexOf(model);
  return make("span", { class: level < 0 ? "" : `level-${level % 5}`, title: model }, text);
}

async function lane(speculation, prompt) {
  const chat = (await (await call("tokenizer_info")).json()).chat_template;
  const asked = chat ? { messages: [{ role: "user", content: prompt }] } : { prompt };
  const body = { ...asked, speculation, max_tokens: 96, temperature: 0, stream: true, return_proposers: true };
  const parts = [];
  let began;
  let speed = 0;
  for await (const choice of events(await call(chat ? "v1/chat/completions" : "v1/completions", "POST", body))) {
    parts.push(...choice.proposers);
    if (began) speed = (1000 * (parts.length - 1)) / Math.max(0.1, performance.now() - began);
    began ??= performance.now();
    $(`${speculation}-text`).append(...choice.proposers.map((part) => coloured(part.model, part.text)));
    $(`${speculation}-time`).textContent = `${speculation}: ${parts.length} tokens, ${round(speed)} a second`;
  }
  return { parts, speed, text: parts.map((part) => part.text).join("") };
}

// The lanes take turns: together they would share passes, and each would slow the other.
$("play").onsubmit = async (event) => {
  event.preventDefault();
  for (const id of ["auto-text", "off-text", "legend", "result"]) $(id).replaceChildren();
  $("race").disabled = true;
  try {
    const prompt = $("prompt").value;
    const auto = await lane("auto", prompt);
    $("legend").append("Proposed by: ", ...[...new Set(auto.parts.map((part) => part.model))].map((m) => coloured(m, m)));
    const off = await lane("off", prompt);
    const lead = off.speed ? `, ${round(auto.speed / off.speed)}× as fast` : "";
    $("result").textContent = `${auto.text === off.text ? "Identical text" : "The texts differ"}${lead}.`;
  } catch (error) {
    $("result").textContent = error.message;
  }
  $("race").disabled = false;
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  refresh();
};
$("rollout").onsubmit = (event) => {
  event.preventDefault();
  change("admin/rollout", { share: $("share").value / 100, audit: $("audit").value / 100, guard: $("guard").checked });
};
for (const speculation of ["auto", "off"]) $(speculation).onclick = () => change("admin/chain", { speculation });

for (;;) {
  await refresh();
  await new Promise((resume) => setTimeout(resume, 2000));
}
