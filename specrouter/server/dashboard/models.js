// The server's models, which of them are loaded, and the choice of the one that the page shows.

import { $, fill, make, write } from "./dom.js";
import { chosenModel } from "./server.js";

// Returns the chosen pool, if the server has any.
export function showModels(models) {
  const pools = models.filter((model) => model.task === "generate");
  const chosen = pools.find((model) => model.name === chosenModel) ?? (chosenModel ? null : pools[0]);
  const item = (model) => {
    const address = `?${new URLSearchParams({ model: model.name })}`;
    const name = model.task === "generate" ? make("a", { href: address, "aria-current": model === chosen }, model.name) : model.name;
    const task = { embed: "embedder", rerank: "reranker" }[model.task];
    const notes = [task, model.state, model.requests && `requests: ${model.requests}`].filter(Boolean);
    return make("li", { class: model.state }, name, " ", make("span", { class: "note" }, notes.join(", ")));
  };
  $("models").hidden = models.length === 1 && chosen?.state === "loaded";
  fill($("model-list"), models.map(item));
  $("load").hidden = chosen?.state !== "unloaded";
  if (chosen?.state !== "unloaded") write($("load-notice"));
  return chosen;
}
