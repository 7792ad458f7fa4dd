// The chat box. It is an ordinary client, so it needs an API key if the router requires one.

import { client, explain, stream } from "./api.js";
import { byId, fromTemplate, notify, repeat, setOptions, setText } from "./page.js";
import { timelinesOf } from "./timeline.js";
import { counted, span } from "./format.js";

// The conversation auto-scrolls while it is within this many pixels of the bottom.
const NEAR_END = 24;

export class Chat {
  #history = [];
  #running = null;
  // Once a model is selected or used, the conversation stays with it.
  #model = "";
  #refusedKey = null;

  // The model list is refreshed every `pause` milliseconds.
  constructor(pause) {
    const [form, listModels] = [byId("chat-form"), repeat(pause, () => this.#listModels())];
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else this.#ask(byId("prompt").value.trim());
    });
    // The button changes between Send and Stop, so the second click of a double click is ignored.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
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
    byId("client-key").addEventListener("change", listModels);
    byId("model").addEventListener("change", () => {
      this.#model = byId("model").value;
      listModels();
    });
  }

  async #listModels() {
    const key = byId("client-key").value;
    if (key === this.#refusedKey) return;
    try {
      const { models, defaultModel } = await client("models");
      const [names, chosen] = [models.map((model) => model.name), this.#model || defaultModel];
      const isGone = chosen && !names.includes(chosen);
      const options = names.map((name) => [name, name]);
      if (isGone) options.unshift([chosen, `${chosen} (no engine)`]);
      setOptions(byId("model"), options, chosen);
      if (chosen) byId("model").value = chosen;
      byId("model").hidden = !options.length;
      const gone = `${chosen} has no engine now. Wait for one, or pick another model.`;
      notify(byId("chat-notice"), isGone ? gone : "");
      this.#refusedKey = null;
    } catch (error) {
      if (!error.unauthenticated) return;
      this.#refusedKey = key;
      byId("key-field").hidden = false;
      notify(byId("chat-notice"), key ? "That is not a valid API key." : "");
    }
  }

  async #ask(content) {
    if (!content) return;
    const [history, question] = [this.#history, { role: "user", content }];
    this.#model ||= byId("model").value;
    byId("prompt").value = "";
    const asked = bubble("user");
    asked.text.append(content);
    const [answer, running] = [bubble("assistant"), (this.#running = new AbortController())];
    setText(byId("send"), "Stop");
    let hasFailed = false;
    try {
      await this.#listen([...history, question], answer);
    } catch (error) {
      hasFailed = !running.signal.aborted;
      answer.item.classList.toggle("failed", hasFailed);
      answer.annotate({ waiting: "", ending: hasFailed ? explain(error) : "stopped" });
      if (error.unauthenticated) byId("client-key").focus();
    }
    // The next turn sends the conversation as displayed. A question without an answer is withdrawn.
    const said = answer.text.textContent;
    if (said) history.push(question, { role: "assistant", content: said });
    else if (history === this.#history) byId("prompt").value ||= content;
    if (!said && running.signal.aborted) for (const { item } of [asked, answer]) item.remove();
    this.#running = null;
    setText(byId("send"), "Send");
    if (answer.requestId) await nameEngines(answer);
  }

  async #listen(messages, answer) {
    const began = performance.now();
    // Greedy sampling, so that an engine with the wrong weights stands out from the others.
    const body = { model: this.#model || undefined, messages, sampling: { temperature: 0 } };
    answer.annotate({ waiting: "waiting for an engine" });
    const { requestId, results } = await stream("chat:stream", body, this.#running.signal);
    answer.requestId = requestId;
    let first = "";
    for await (const { origin, choices, usage } of results) {
      if (origin) {
        answer.annotate({ waiting: "", model: origin.model, engine: `began on ${origin.engine}` });
      }
      for (const choice of choices) {
        const extra = JSON.parse(choice.messageExtraJson || "{}");
        const reasoning = choice.reasoningContent || extra.reasoning;
        answer.write(reasoning ?? "", choice.text ?? "");
        if (!first && (reasoning || choice.text)) {
          first = `first token in ${span((performance.now() - began) / 1000)}`;
          answer.annotate({ first });
        }
        if (choice.finishReason === "length") {
          answer.annotate({ ending: "truncated at the token limit" });
        }
      }
      if (usage) answer.annotate({ tokens: counted(usage.completionTokens ?? 0, "token") });
    }
  }
}

// A client sees only the engine that started its answer. Listing all needs the admin secret.
async function nameEngines(answer) {
  const timelines = await timelinesOf(answer.requestId).catch(() => []);
  const attempts = timelines.flatMap((timeline) => timeline.attempts);
  const names = attempts.filter((x) => x.deltas && x.role !== "prefill").map((x) => x.engine);
  if (names.length) answer.annotate({ engine: `answered by ${names.join(", then by ")}` });
}

function bubble(role) {
  const item = byId("messages").appendChild(fromTemplate("message"));
  const [details, text, note] = item.children;
  const facts = { waiting: "", model: "", engine: "", first: "", tokens: "", ending: "" };
  item.className = role;
  byId("messages").scrollTop = byId("messages").scrollHeight;
  return {
    item,
    text,
    write: following((reasoning, piece) => {
      if (reasoning) details.hidden = false;
      if (reasoning) details.lastChild.append(reasoning);
      if (piece) text.append(piece);
    }),
    annotate: following((updates) => {
      setText(note, Object.values(Object.assign(facts, updates)).filter(Boolean).join(" · "));
    }),
  };
}

// Wraps a DOM update so that it keeps the bottom in view, unless the user has scrolled up.
const following = (change) => (...values) => {
  const list = byId("messages");
  const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < NEAR_END;
  change(...values);
  if (wasAtEnd) list.scrollTop = list.scrollHeight;
};
