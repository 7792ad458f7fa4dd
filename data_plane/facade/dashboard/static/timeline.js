// Looks up and displays one request's timeline: its waits and attempts.

import { admin, explain } from "./api.js";
import { byId, setLines } from "./page.js";
import { clock, counted, format, span } from "./format.js";

const TONES = { ok: "good", running: "", preempted: "", waiting: "wary", cancelled: "wary" };

export const timelinesOf = async (id) =>
  (await admin(`requests/${encodeURIComponent(id)}`)).stories;

// An empty id hides the timeline.
export async function showTimeline(id) {
  let lines = [];
  try {
    if (id) lines = (await timelinesOf(id)).flatMap(linesOf);
  } catch (error) {
    lines = [{ text: explain(error), tone: "bad" }];
  }
  setLines(byId("timeline"), lines);
  byId("timeline").hidden = !lines.length;
}

function linesOf(timeline) {
  const { team, caller, replica, usage, waits, attempts } = timeline;
  const steps = [...waits, ...attempts]
    .sort((a, b) => parseFloat(a.start) - parseFloat(b.start))
    .map((x) => ({ time: `+${span(x.start)}`, text: x.description, tone: x.outcome && toneOf(x) }));
  const ending = [
    outcomeOf(timeline),
    timeline.firstToken && `TTFT ${span(timeline.firstToken)}`,
    usage && counted(usage.promptTokens, "prompt token"),
    usage && `${format(usage.cachedTokens)} cached`,
    usage && counted(usage.completionTokens, "output token"),
  ].filter(Boolean);
  const who = caller === team ? caller : `${caller} of team ${team}`;
  const model = timeline.model || timeline.askedModel || "no model";
  const session = timeline.session ? ` in session ${timeline.session}` : "";
  return [
    { time: clock(timeline.time), text: `${who} asked ${replica} for ${model}${session}` },
    ...steps,
    { time: `+${span(timeline.duration)}`, text: ending.join(" · "), tone: toneOf(timeline) },
  ];
}

const outcomeOf = ({ outcome, error }) => (error ? `${outcome}: ${error}` : outcome);

export const toneOf = ({ outcome }) => TONES[outcome] ?? "bad";
