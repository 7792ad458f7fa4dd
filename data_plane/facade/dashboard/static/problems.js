// Displays the problems that the control plane has diagnosed (control_plane/observe/diagnosis.py).

import { byId, setLines } from "./page.js";
import { clock } from "./format.js";

export function showProblems({ problems, engines }) {
  const lines = problems.map(({ severity, summary, time, detail }) => ({
    text: `${summary}${time ? ` at ${clock(time)}` : ""}${detail ? `: ${detail}` : ""}`,
    tone: severity === "SEVERITY_ERROR" ? "bad" : "wary",
  }));
  const none = engines.length
    ? { text: "Nothing is wrong.", tone: "good" }
    : { text: "The fleet has no engine yet.", tone: "wary" };
  setLines(byId("problems"), lines.length ? lines : [none]);
}
