// The chat box. It is a client like any other, so it needs a client key where clients do.

import { explain, stream } from "./api.js";
import { byId, format, fromTemplate, setText } from "./page.js";

export class Chat {
  #history = [];
  #running = null;

  constructor() {
    const form = byId("chat-form");
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else this.#ask(byId("prompt").value.trim());
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) form.requestSubmit();
    });
    byId("clear").addEventListener("click", () => {
      this.#running?.abort();
      this.#history = [];
      byId("messages").replaceChildren();
    });
    this.offer([]);
  }

  offer(models) {
    const select = byId("model");
    select.hidden = !models.length;
    if ([...select.options].map((option) => option.value).join("\n") === models.join("\n")) return;
    const chosen = select.value;
    select.replaceChildren(...models.map((name) => new Option(name, name, false, name === chosen)));
  }

  async #ask(content) {
    if (!content) return;
    const [history, question] = [this.#history, { role: "user", content }];
    byId("prompt").value = "";
    bubble("user").text.append(content);
    const answer = bubble("assistant");
    this.#running = new AbortController();
    setText(byId("send"), "Stop");
    try {
      await this.#listen([...history, question], answer);
      history.push(question, { role: "assistant", content: answer.text.textContent });
    } catch (error) {
      const stopped = this.#running.signal.aborted;
      answer.item.classList.toggle("failed", !stopped);
      setText(answer.note, stopped ? "stopped" : explain(error));
      if (!stopped) byId("prompt").value ||= content;
      if (error.unauthenticated) {
        byId("key-field").hidden = false;
        byId("client-key").focus();
      }
    }
    this.#running = null;
    setText(byId("send"), "Send");
    scrollDown();
  }

  async #listen(messages, { text, note }) {
    const began = performance.now();
    const outputs = stream("chat:stream", {
      secret: byId("client-key").value.trim(),
      // Greedy, so that an engine with wrong weights stands out from the others.
      body: { model: byId("model").value || undefined, messages, sampling: { temperature: 0 } },
      signal: this.#running.signal,
    });
    const facts = {};
    setText(note, "waiting for an engine");
    for await (const { origin, choices, usage } of outputs) {
      const piece = choices.map((choice) => choice.text ?? "").join("");
      text.append(piece);
      if (origin) facts.engine = `answered by ${origin.engine}`;
      if (piece) facts.first ??= `first token in ${format(performance.now() - began)} ms`;
      if (usage) facts.tokens = `${usage.completionTokens ?? 0} tokens`;
      setText(note, Object.values(facts).join(" · "));
      scrollDown();
    }
  }
}

function bubble(role) {
  const item = byId("messages").appendChild(fromTemplate("message"));
  item.className = role;
  scrollDown();
  return { item, text: item.querySelector("p"), note: item.querySelector("small") };
}

function scrollDown() {
  byId("messages").scrollTop = byId("messages").scrollHeight;
}
