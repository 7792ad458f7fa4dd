// Looks up and displays one request's timeline: its waits and attempts.

import { admin, explain } from "./api.js";
import { byId, setLines } from "./page.js";
import { awaited, clock, counted, format, span } from "./format.js";

export const timelinesOf = async (id) =>
  (await admin(`requests/${encodeURIComponent(id)}`)).stories;

export function watchTimelineForm() {
  byId("timeline-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const id = byId("request-id").value.trim();
    let lines = [];
    try {
      if (id) lines = (await timelinesOf(id)).flatMap(linesOf);
    } catch (error) {
      lines = [{ text: explain(error), tone: "bad" }];
    }
    setLines(byId("timeline"), lines);
    byId("timeline").hidden = !lines.length;
  });
}

function linesOf(timeline) {
  const { team, replica, usage, waits, attempts } = timeline;
  const steps = [
    ...waits.map((x) => ({ ...x, text: `Waited ${span(x.duration)} for ${awaited(x.reason)}` })),
    ...attempts.map((x) => ({ ...x, text: attemptText(x), tone: toneOf(x) })),
  ].sort((a, b) => parseFloat(a.start) - parseFloat(b.start));
  const ending = [
    outcomeOf(timeline),
    timeline.firstToken && `first token after ${span(timeline.firstToken)}`,
    usage && counted(usage.promptTokens, "prompt token"),
    usage && `${format(usage.cachedTokens)} cached`,
    usage && counted(usage.completionTokens, "output token"),
  ].filter(Boolean);
  const model = timeline.model || timeline.askedModel || "no model";
  const session = timeline.session ? ` in session ${timeline.session}` : "";
  return [
    { time: clock(timeline.time), text: `${team} asked ${replica} for ${model}${session}` },
    ...steps.map((step) => ({ ...step, time: `+${span(step.start)}` })),
    { time: `+${span(timeline.duration)}`, text: ending.join(" · "), tone: toneOf(timeline) },
  ];
}

function attemptText(attempt) {
  const role = attempt.role === "mixed" ? "" : ` (${attempt.role})`;
  const cached = attempt.cachedTokens ?? `about ${attempt.expectedCachedTokens}`;
  const gave = `gave ${counted(attempt.deltas, "delta")} in ${span(attempt.duration)}`;
  return `${attempt.engine}${role} had ${cached} tokens cached, and ${gave}; ${outcomeOf(attempt)}`;
}

const outcomeOf = ({ outcome, error }) => (error ? `${outcome}: ${error}` : outcome);

const toneOf = ({ outcome }) => ({ ok: "good", running: "", waiting: "wary" })[outcome] ?? "bad";
