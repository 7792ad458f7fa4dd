// The models table: readiness, queues, KV memory and latency per model.

import { byId, setText } from "./page.js";
import { listLink } from "./requests.js";
import { numbers, Table } from "./table.js";
import { counted, format, percent, period, span } from "./format.js";

const FULL_MEMORY = 0.9;

const table = new Table(byId("models"), [
  { label: "Model", text: (model) => model.name, style: "name" },
  numbers("Ready", (model) => model.readyEngines, format, {
    text: (model) => `${model.readyEngines} of ${model.engines}`,
    note: ({ demandEngines }) => demandEngines > 0 && `load needs ${counted(Math.ceil(demandEngines), "engine")}`,
    tone: (model) => (model.readyEngines ? model.readyEngines < model.engines && "wary" : "bad"),
  }),
  numbers("Running", (model) => model.running, format),
  numbers("Waiting", (model) => model.waiting, format, {
    note: ({ waits }) => waits.length && `for ${waits[0].description}`,
    // Background work is meant to wait.
    tone: ({ waits }) => waits.some((x) => x.reason !== "WAIT_REASON_SPARE_CAPACITY") && "wary",
  }),
  numbers("KV memory", (model) => model.kvUsage, percent, {
    tone: (model) => model.kvUsage > FULL_MEMORY && "wary",
  }),
  numbers("Hit rate", ({ recent }) => recent.cachedTokens / recent.promptTokens, percent),
  numbers("TTFT", ({ recent }) => recent.firstToken?.p50, (x) => (x ? span(x) : "–"), {
    note: ({ recent }) => recent.firstToken && `p95 ${span(recent.firstToken.p95)}`,
    link: (model) => listLink({ filter: "slowest", model: model.name }),
  }),
  numbers("Tokens/s", ({ recent }) => recent.outputTokens / Math.max(recent.seconds, 1), format),
]);

export function showModels({ models, recent }) {
  setText(byId("period"), `Rates and TTFT cover the last ${period(recent.seconds)}`);
  table.show(models);
}
