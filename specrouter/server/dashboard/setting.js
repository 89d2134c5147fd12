// One of the operator's settings: changing it, and saying what became of the change.

import { sentence, write } from "./dom.js";
import { call } from "./server.js";

export class Setting {
  #path;
  #notice;
  #read; // The setting as a change would spell it, from its route's report.
  #value; // As JSON. The notice is about this value, and goes with it.
  #unconfirmed = null; // A change that got no answer. It is mentioned until it holds or another is made.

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
      this.#unconfirmed = refused ? null : body;
    }
    dispatchEvent(new Event("steered"));
  }

  follow(report) {
    const inForce = this.#read(report);
    const value = JSON.stringify(inForce);
    if (this.#unconfirmed && JSON.stringify({ ...inForce, ...this.#unconfirmed }) !== value) {
      write(this.#notice, "The change was not confirmed, and the server does not have it. Make it again.");
    } else if (this.#unconfirmed || value !== this.#value) this.#say("");
    this.#value = value;
  }

  #say(text, kind = "fault") {
    this.#unconfirmed = null;
    this.#notice.className = kind;
    write(this.#notice, text);
  }
}
