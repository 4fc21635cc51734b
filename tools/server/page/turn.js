// One request for a reply.

import { withUrls } from "./image_store.js";
import { chatChunks, untilLoaded } from "./api.js";

/** Images go before the text, as models were trained. One that is gone is left out. */
function forServer({ role, content: text, reasoning, pictures: images = [] }) {
  const parts = images.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text;
  return reasoning ? { role, content, reasoning_content: reasoning } : { role, content };
}

export class Turn {
  #aborter = new AbortController();
  reply = { role: "assistant", content: "", reasoning: "" };

  /** `history` ends with the user's message. */
  constructor(history) {
    this.history = history;
    this.messages = [...history, this.reply];
  }

  get hasReply() {
    return Boolean(this.reply.content || this.reply.reasoning || this.reply.ending);
  }

  stop() {
    this.#aborter.abort();
  }

  /** Calls `onChunk` as the reply grows. Stopping is no failure. */
  async run({ system, key, ...sampling }, { onWait, onChunk }) {
    const { signal } = this.#aborter;
    const history = (await withUrls(this.history)).map(forServer);
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history];
    try {
      await untilLoaded(onWait, signal);
      for await (const chunk of chatChunks({ ...sampling, messages }, key, signal)) {
        this.#take(chunk);
        onChunk();
      }
    } catch (error) {
      if (!signal.aborted) throw error;
      if (this.hasReply) this.reply.ending ??= "stopped";
    } finally {
      this.stop(); // frees the server's slot, whatever went wrong
    }
  }

  #take({ choices, timings }) {
    const { delta, finish_reason: ending } = choices?.[0] ?? {};
    this.reply.content += delta?.content ?? "";
    this.reply.reasoning += delta?.reasoning_content ?? "";
    if (timings) Object.assign(this.reply, { tokens: timings.predicted_n, speed: timings.predicted_per_second });
    if (ending) this.reply.ending = ending;
  }
}
