// Displays problems and events. Their text comes from the control plane (control_plane/observe).

import { byId, notify, setLines } from "./page.js";
import { listLink } from "./requests.js";
import { clock } from "./format.js";

const TONES = { TONE_GOOD: "good", TONE_WARNING: "wary", TONE_BAD: "bad" };

const sentence = ({ summary, time, detail }) =>
  `${summary}${time ? ` at ${clock(time)}` : ""}${detail ? `: ${detail}` : ""}`;

export function showProblems({ problems, partial, engines }) {
  const lines = problems.map((problem) => ({
    text: sentence(problem),
    tone: problem.severity === "SEVERITY_ERROR" ? "bad" : "wary",
    link: problem.requests && { text: "Show requests", href: listLink(problem.requests) },
  }));
  const none = engines.length
    ? { text: "Nothing is wrong.", tone: "good" }
    : { text: "The fleet has no engine yet.", tone: "wary" };
  setLines(byId("problems"), lines.length ? lines : [none]);
  notify(byId("partial"), partial ? `${sentence(partial)}.` : "");
}

// `changes` are the settings and upstreams that RPCs have changed.
export function showEvents(events, changes) {
  const inEffect = changes.filter((change) => !change.overridden).map(sentence);
  notify(byId("changes"), inEffect.length ? `Changed by RPC: ${inEffect.join("; ")}.` : "");
  const lines = events
    .toReversed()
    .map(({ time, description, tone }) => ({ time: clock(time), text: description, tone: TONES[tone] }));
  setLines(byId("events"), lines.length ? lines : [{ text: "Nothing yet." }]);
}
