// The models table: readiness, queues, KV memory and latency per model.

import { byId } from "./page.js";
import { numbers, Table } from "./table.js";
import { awaited, format, percent, span } from "./format.js";

const FULL_MEMORY = 0.9;

const table = new Table(byId("models"), [
  { label: "Model", text: (model) => model.name, style: "name" },
  numbers("Ready", (model) => model.readyEngines, format, {
    text: (model) => `${model.readyEngines} of ${model.engines}`,
    note: (model) => model.demandEngines > 0 && `work for ${format(model.demandEngines)}`,
    tone: (model) => (model.readyEngines ? model.readyEngines < model.engines && "wary" : "bad"),
  }),
  numbers("Running", (model) => model.running, format),
  numbers("Waiting", (model) => model.waiting, format, {
    note: ({ waits }) => waits.length && `for ${awaited(waits[0].reason)}`,
    tone: (model) => model.waiting && "wary",
  }),
  numbers("KV memory", (model) => model.kvUsage, percent, {
    tone: (model) => model.kvUsage > FULL_MEMORY && "wary",
  }),
  numbers("Hit rate", ({ recent }) => recent.cachedTokens / recent.promptTokens, percent),
  numbers("TTFT", ({ recent }) => recent.firstToken?.p50, (x) => (x ? span(x) : "–"), {
    note: ({ recent }) => recent.firstToken && `p95 ${span(recent.firstToken.p95)}`,
  }),
  numbers("Tokens/s", ({ recent }) => recent.outputTokens / Math.max(recent.seconds, 1), format),
]);

export const showModels = (models) => table.show(models);
