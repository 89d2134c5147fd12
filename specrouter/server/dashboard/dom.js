// Building the page. Text only ever enters it as text nodes. What has not changed is left alone,
// so that a refresh takes no focus or selection, and a screen reader does not repeat itself.

const SHAPES = new Set(["path", "rect", "circle", "text"]);

export const $ = (id) => document.getElementById(id);
export const round = (value) => value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);
export const clock = (ms) => new Date(ms).toLocaleTimeString([], { hourCycle: "h23" });
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
export const spell = (chain) => chain.join(" → ");

export function make(tag, attributes = {}, ...children) {
  const node = SHAPES.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Parts that are false or empty are left out.
export function write(node, ...parts) {
  const text = parts.filter(Boolean).join(" ");
  if (node.textContent !== text) node.textContent = text;
}

export function fill(parent, nodes) {
  const old = parent.children;
  if (old.length !== nodes.length || nodes.some((node, i) => !node.isEqualNode(old[i]))) parent.replaceChildren(...nodes);
}

// A node that is moved loses the focus, so the others move around the one that has it.
export function arrange(parent, nodes) {
  const old = [...parent.children];
  if (old.length === nodes.length && old.every((node, i) => node === nodes[i])) return;
  const held = nodes.findIndex((node) => node.contains(document.activeElement));
  if (held < 0) return parent.replaceChildren(...nodes);
  for (const node of old) if (node !== nodes[held]) node.remove();
  nodes[held].before(...nodes.slice(0, held));
  nodes[held].after(...nodes.slice(held + 1));
}
