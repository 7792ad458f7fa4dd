// What happened to one request?

import { admin, explain } from "./api.js";
import { byId, setLines } from "./page.js";
import { awaited, clock, counted, format, span } from "./words.js";

export const storiesOf = async (id) => (await admin(`requests/${encodeURIComponent(id)}`)).stories;

export function watchStoryForm() {
  byId("story-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const id = byId("request-id").value.trim();
    let lines = [];
    try {
      if (id) lines = (await storiesOf(id)).flatMap(linesOf);
    } catch (error) {
      lines = [{ text: explain(error), tone: "bad" }];
    }
    setLines(byId("story"), lines);
    byId("story").hidden = !lines.length;
  });
}

function linesOf(story) {
  const { usage, waits, attempts } = story;
  const steps = [
    ...waits.map((x) => ({ ...x, text: `Waited ${span(x.duration)} for ${awaited(x.reason)}` })),
    ...attempts.map((x) => ({ ...x, text: attemptText(x), tone: toneOf(x) })),
  ].sort((a, b) => parseFloat(a.start) - parseFloat(b.start));
  const ending = [
    outcomeOf(story),
    story.firstToken && `first token after ${span(story.firstToken)}`,
    usage && counted(usage.promptTokens, "prompt token"),
    usage && `${format(usage.cachedTokens)} cached`,
    usage && counted(usage.completionTokens, "output token"),
  ].filter(Boolean);
  const model = story.model || story.askedModel || "no model";
  const session = story.session ? ` in session ${story.session}` : "";
  return [
    { time: clock(story.time), text: `${story.team} asked ${story.replica} for ${model}${session}` },
    ...steps.map((step) => ({ ...step, time: `+${span(step.start)}` })),
    { time: `+${span(story.duration)}`, text: ending.join(" · "), tone: toneOf(story) },
  ];
}

function attemptText(attempt) {
  const role = attempt.role === "mixed" ? "" : ` (${attempt.role})`;
  const cached = attempt.cachedTokens ?? `about ${attempt.expectedCachedTokens}`;
  const gave = `gave ${counted(attempt.deltas, "piece")} in ${span(attempt.duration)}`;
  return `${attempt.engine}${role} had ${cached} tokens cached, and ${gave}; ${outcomeOf(attempt)}`;
}

const outcomeOf = ({ outcome, error }) => (error ? `${outcome}: ${error}` : outcome);

const toneOf = ({ outcome }) => ({ ok: "good", running: "", waiting: "wary" })[outcome] ?? "bad";
