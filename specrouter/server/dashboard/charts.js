// Drawing. One unit is one pixel, so the text has the same size on every screen.

import { clock, fill, make, round } from "./dom.js";

const BOX = 48; // A model's height.
const GAP = 40; // Between two models: room for a number.
const CLEAR = 24; // The lowest arch's height, which keeps its number off the models.
const LETTER = 9; // At most, in a model's name.

// Models lie on a line, cheapest first: across the page if they fit, and otherwise down it.
// `at(i, aside)` is the point that far to one side of model i's centre.
function layOut(names, width) {
  const wanted = Math.max(104, 12 + LETTER * Math.max(...names.map((name) => name.length)));
  if (names.length * (wanted + GAP) - GAP + 4 <= width) {
    const step = (width - wanted - 4) / Math.max(1, names.length - 1);
    const reach = Math.max(CLEAR, 30 * (names.length - 2));
    const middle = BOX / 2 + reach + 12;
    return { box: wanted, edge: BOX / 2, reach, height: 2 * middle, at: (i, aside) => [wanted / 2 + 2 + i * step, middle + aside] };
  }
  const box = Math.min(wanted, width / 2);
  const step = BOX + 36;
  const reach = Math.min(160, (width - box) / 2 - 18);
  return { box, edge: box / 2, reach, height: (names.length - 1) * step + BOX + 4, at: (i, aside) => [width / 2 - aside, BOX / 2 + 2 + i * step] };
}

export function drawPool(svg, profile, report) {
  const { chain } = report.active;
  const models = new Map(profile.models.map((model) => [model.name, model]));
  const names = [...new Set([models.has(chain[0]) ? "ngram" : chain[0], ...models.keys()])];
  const { box, edge, reach, height, at } = layOut(names, svg.clientWidth);
  const lines = [];
  const labels = [];
  for (const pair of profile.pairs) {
    const [from, to] = [names.indexOf(pair.drafter), names.indexOf(pair.verifier)];
    if (from < 0 || to < 0 || pair.temperature !== report.conditions.temperature) continue;
    const running = chain.includes(pair.drafter) && chain[chain.indexOf(pair.drafter) + 1] === pair.verifier;
    const lit = running ? "lit" : "";
    // An edge that skips some models arches past them: on one side to the target, and on the other to the rest.
    const side = to - from === 1 ? 0 : to === names.length - 1 ? -1 : 1;
    const rise = CLEAR + ((reach - CLEAR) * (to - from - 2)) / Math.max(1, names.length - 3);
    const [x, y] = at((from + to) / 2, side * (edge + rise));
    const bend = at((from + to) / 2, side * (edge + 2 * rise));
    lines.push(make("path", { class: lit, d: `M${at(from, side * edge)}Q${bend} ${at(to, side * edge)}` }));
    labels.push(make("text", { class: `edge ${lit}`, x, y: y + 4 }, round(pair.acceptance)));
  }
  const nodes = names.flatMap((name, i) => {
    const [x, y] = at(i, 0);
    const model = models.get(name);
    const note = model ? `${round(model.ms_by_rows[1])} ms, ${model.device}` : "lookup";
    const fit = name.length * LETTER > box ? { textLength: box - 8, lengthAdjust: "spacingAndGlyphs" } : {};
    return [
      make("rect", { class: chain.includes(name) ? "lit" : "", x: x - box / 2, y: y - BOX / 2, width: box, height: BOX, rx: 8 }),
      make("text", { class: "name", x, y: y - 3, ...fit }, name),
      make("text", { x, y: y + 14 }, note),
    ];
  });
  svg.setAttribute("height", height);
  fill(svg, [...lines, ...labels, ...nodes]);
}

export function drawSeries(svg, history, field, ceiling) {
  const [left, right] = [44, svg.clientWidth - 6];
  const points = history.filter((point) => point[field] !== null);
  if (!points.length) return fill(svg, [make("text", { x: right / 2, y: 55 }, "Nothing measured yet")]);
  const top = ceiling ?? Math.max(...points.map((point) => point[field]));
  const [first, last] = [history[0].time, history.at(-1).time];
  const at = (point) => [left + ((right - left) * (point.time - first)) / (last - first || 1), 88 - (80 * point[field]) / top];
  fill(svg, [
    make("path", { d: `M${left} 8H${right}M${left} 88H${right}` }),
    make("text", { x: 20, y: 12 }, round(top)),
    make("text", { x: 20, y: 92 }, "0"),
    make("text", { x: left + 26, y: 104 }, clock(1000 * first)),
    make("text", { x: right - 26, y: 104 }, last > first ? clock(1000 * last) : ""),
    make("path", { class: "lit", d: `M${points.map(at).join("L")}` }),
    ...points.map(at).map(([cx, cy]) => make("circle", { cx, cy, r: 2 })),
  ]);
}
