// The form that asks for the key.

import { $, sentence, write } from "./dom.js";
import { hasKey, keepKey, tryKey } from "./server.js";

export function onKey(open) {
  $("login").onsubmit = (event) => {
    event.preventDefault();
    write($("problem"));
    tryKey($("key").value);
    open();
  };
  $("logout").onclick = () => {
    tryKey("");
    location.reload();
  };
}

export function askForKey(refusal) {
  write($("problem"), hasKey() && sentence(`refused: ${refusal.message}`));
  $("key").ariaInvalid = hasKey();
  tryKey("");
  $("logout").hidden = true;
  $("login").hidden = false;
  $("key").select();
}

export function letIn() {
  keepKey();
  $("key").value = "";
  $("login").hidden = true;
  $("logout").hidden = !hasKey();
}
