// The fleet's event log, newest first.

import { byId, setLines } from "./page.js";
import { clock, counted } from "./format.js";

export function showEvents(events) {
  const lines = events.toReversed().map((event) => {
    const [happened, tone] = describe(event);
    const text = event.cause ? `${happened}: ${event.cause}` : happened;
    return { time: clock(event.time), text, tone };
  });
  setLines(byId("events"), lines.length ? lines : [{ text: "Nothing yet." }]);
}

function describe({ kind, engine, model, count }) {
  const words = {
    ENGINE_JOINED: [`${engine} joined with ${model || "no model"}`],
    ENGINE_LOST: [`${engine} was lost with ${counted(count, "request")} running`, "bad"],
    ENGINE_LEFT: [`${engine} left`],
    ENGINE_TRIPPED: [`${engine} tripped`, "bad"],
    ENGINE_UNHEALTHY: [`${engine} is unhealthy`, "bad"],
    ENGINE_DRAINED: [`${engine} was drained`, "wary"],
    ENGINE_PAUSED: [`${engine} is paused`, "wary"],
    ENGINE_RELOADED: [`${engine} was reloaded`],
    ENGINE_READY: [`${engine} is ready again`, "good"],
    ANSWERS_RESUMED: [`Resumed ${counted(count, "answer")} of ${engine || model}`, "good"],
    POISON: [`A request to ${model} was marked as poison`, "bad"],
    CONFIG_CHANGED: ["New settings"],
    CONFIG_REFUSED: ["New settings were not applied", "bad"],
  };
  return words[String(kind).replace("EVENT_KIND_", "")] ?? [engine];
}
