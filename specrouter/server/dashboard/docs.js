// Shows the server's OpenAPI document, which takes a key as the routes do.

import { $, sentence, write } from "./dom.js";
import { askForKey, letIn, onKey } from "./login.js";
import { call, hasKey, keyAsSent } from "./server.js";

async function open() {
  try {
    const spec = await call("openapi.json");
    letIn();
    const onComplete = () => hasKey() && ui.preauthorizeApiKey("key", keyAsSent());
    const ui = SwaggerUIBundle({ spec, domNode: $("api"), deepLinking: true, defaultModelsExpandDepth: -1, onComplete });
  } catch (failure) {
    if (failure.status === 401) askForKey(failure);
    else write($("problem"), sentence(failure.message));
  }
}

onKey(open);
open();
