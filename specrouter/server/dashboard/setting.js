// One of the operator's settings: changing it, and saying what became of the change.

import { sentence, write } from "./dom.js";
import { call } from "./server.js";

export class Setting {
  #path;
  #notice;
  #read; // The setting, from its route's report.
  #value; // As JSON. The notice is about this value, and goes with it.
  #unanswered = false;

  constructor(path, notice, read) {
    this.#path = path;
    this.#notice = notice;
    this.#read = read;
  }

  async change(body) {
    this.#say("Applying…", "note");
    try {
      const report = await call(this.#path, { method: "PUT", body });
      this.#value = JSON.stringify(this.#read(report));
      this.#say(report.warning);
    } catch (failure) {
      // Without a refusal, the change may have arrived all the same.
      const refused = failure.status >= 400 && failure.status < 500;
      this.#say(sentence(`${refused ? "not changed" : "the change was not confirmed"}: ${failure.message}`));
      this.#unanswered = !refused;
    }
    dispatchEvent(new Event("steered"));
  }

  follow(report, recovered) {
    const value = JSON.stringify(this.#read(report));
    if (value !== this.#value || (recovered && this.#unanswered)) this.#say("");
    this.#value = value;
  }

  #say(text, kind = "fault") {
    this.#unanswered = false;
    this.#notice.className = kind;
    write(this.#notice, text);
  }
}
