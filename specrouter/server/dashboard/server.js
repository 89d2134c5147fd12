// Calls to the server, with the key that this tab was given.

const STORED = `key for ${new URL(".", location)}`; // A proxy may offer several servers on one origin.
const PATIENCE_MS = 30_000; // Of silence. A stream is never silent for more than 5 s.

export const chosenModel = new URLSearchParams(location.search).get("model");

let key = sessionStorage.getItem(STORED) ?? "";

// `status` is 0 if no answer came from SpecRouter itself.
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

// A header holds bytes, and the server compares them with the key's UTF-8.
export const keyAsSent = () => String.fromCharCode(...new TextEncoder().encode(key));
export const hasKey = () => key !== "";

// A key is stored only once it has worked.
export function tryKey(given) {
  key = given.trim();
  sessionStorage.removeItem(STORED);
}
export function keepKey() {
  if (key) sessionStorage.setItem(STORED, key);
}

// The reply's text, piece by piece. It ends in a Failure, or in the reason why `signal` was aborted.
async function* pieces(path, { method = "GET", body, signal }) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${keyAsSent()}` }) };
  const timeout = new AbortController();
  const either = AbortSignal.any([timeout.signal, signal].filter(Boolean));
  const wait = () => setTimeout(() => timeout.abort(new Failure("the server is not answering")), PATIENCE_MS);
  let timer = wait();
  try {
    const address = chosenModel ? `${path}?${new URLSearchParams({ model: chosenModel })}` : path;
    const response = await fetch(address, { method, headers, body: JSON.stringify(body), signal: either, cache: "no-store" });
    if (!response.ok) {
      const message = (await response.json().catch(() => null))?.error?.message;
      throw message ? new Failure(message, response.status) : new Failure(`something in front of the server answers ${response.status}`);
    }
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      clearTimeout(timer);
      timer = wait();
      yield part.value;
    }
  } catch (error) {
    if (either.aborted) throw either.reason;
    throw error instanceof Failure ? error : new Failure("the server cannot be reached");
  } finally {
    clearTimeout(timer);
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Failure("something other than SpecRouter answers here");
  }
}

export async function call(path, options = {}) {
  let text = "";
  for await (const piece of pieces(path, options)) text += piece;
  return parse(text);
}

export async function* events(path, options) {
  let rest = "";
  for await (const piece of pieces(path, options)) {
    const whole = (rest + piece).split("\n\n");
    rest = whole.pop();
    for (const text of whole.filter((each) => each.startsWith("data: "))) {
      if (text === "data: [DONE]") return;
      const event = parse(text.slice("data: ".length));
      if (event.error) throw new Failure(event.error.message, 500);
      yield event;
    }
  }
  throw new Failure("the answer was cut short");
}
