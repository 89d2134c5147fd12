// Drawing. Text only ever enters the page as text nodes.

const SHAPES = new Set(["path", "rect", "circle", "text"]);

export function make(tag, attributes = {}, ...children) {
  const node = SHAPES.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const round = (value) => value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);

// Models lie on a line, cheapest first. An edge that skips some arches over or under them.
export function drawPool(svg, profile, report) {
  const { chain } = report.active;
  const lookups = profile.models.some((model) => model.name === chain[0]) ? ["ngram"] : [chain[0]];
  const names = [...lookups, ...profile.models.map((model) => model.name)];
  const half = Math.min(50, 270 / names.length);
  const x = (name) => half + 4 + (names.indexOf(name) * (752 - 2 * half)) / (names.length - 1);
  const lines = [];
  const labels = [];
  for (const pair of profile.pairs) {
    const [from, to] = [names.indexOf(pair.drafter), names.indexOf(pair.verifier)];
    if (from < 0 || to < 0 || pair.temperature !== report.conditions.temperature) continue;
    const running = chain.includes(pair.drafter) && chain[chain.indexOf(pair.drafter) + 1] === pair.verifier;
    const lit = running ? "lit" : "";
    const [a, b] = [x(pair.drafter), x(pair.verifier)];
    const side = to - from === 1 ? 0 : to === names.length - 1 ? -1 : 1;
    const y = 125 + 24 * side;
    const rise = (side * 90 * (to - from - 1)) / Math.max(2, names.length - 2);
    lines.push(make("path", { class: lit, d: `M${a} ${y}Q${(a + b) / 2} ${y + 2 * rise} ${b} ${y}` }));
    labels.push(make("text", { class: `edge ${lit}`, x: (a + b) / 2, y: y + rise + 4 }, round(pair.acceptance)));
  }
  const nodes = names.flatMap((name) => {
    const model = profile.models.find((each) => each.name === name);
    const lit = chain.includes(name) ? "lit" : "";
    const note = model ? `${round(model.ms_by_rows[1])} ms, ${model.device}` : "lookup";
    const fit = name.length * 8 > 2 * half ? { textLength: 2 * half - 8, lengthAdjust: "spacingAndGlyphs" } : {};
    return [
      make("rect", { class: lit, x: x(name) - half, y: 101, width: 2 * half, height: 48, rx: 8 }),
      make("text", { class: "name", x: x(name), y: 122, ...fit }, name),
      make("text", { x: x(name), y: 139 }, note),
    ];
  });
  svg.replaceChildren(...lines, ...labels, ...nodes);
}

export function drawSeries(svg, history, field, ceiling) {
  const points = history.filter((point) => point[field] !== null);
  if (!points.length) return svg.replaceChildren(make("text", { x: 190, y: 55 }, "No traffic yet"));
  const top = ceiling ?? Math.max(...points.map((point) => point[field]));
  const [first, last] = [points[0].time, points.at(-1).time];
  const at = (point) => [44 + (330 * (point.time - first)) / (last - first || 1), 88 - (80 * point[field]) / top];
  const clock = (time) => new Date(1000 * time).toLocaleTimeString([], { hour12: false });
  svg.replaceChildren(
    make("path", { d: "M44 8H374M44 88H374" }),
    make("text", { x: 20, y: 12 }, round(top)),
    make("text", { x: 20, y: 92 }, "0"),
    make("text", { x: 68, y: 104 }, clock(first)),
    make("text", { x: 350, y: 104 }, clock(last)),
    make("path", { class: "lit", d: `M${points.map(at).join("L")}` }),
    ...points.map(at).map(([cx, cy]) => make("circle", { cx, cy, r: 2 })),
  );
}
