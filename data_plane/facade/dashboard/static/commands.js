// What the buttons that change something share: dialogs, and the report of a failed command.

import { byId, notify } from "./page.js";

const ERROR_MS = 10000;

let errorTimer;

// Wires up a dialog that holds a form and a `.cancel` button.
export function onSubmit(dialog, submit) {
  dialog.querySelector(".cancel")?.addEventListener("click", () => dialog.close());
  // The second click of a double click on the button that opened the dialog must not activate it.
  dialog.addEventListener("click", (event) => {
    if (event.detail < 2) return;
    event.preventDefault();
    event.stopPropagation();
  }, { capture: true });
  dialog.addEventListener("submit", (event) => {
    event.preventDefault();
    submit();
  });
}

// Shows `problem` for a while. An empty one hides the previous problem.
export function report(problem) {
  notify(byId("command-error"), problem);
  clearTimeout(errorTimer);
  errorTimer = setTimeout(() => notify(byId("command-error"), ""), ERROR_MS);
}

export const missedText = (missed) =>
  missed.map((x) => `${x.replica} did not get the command: ${x.error}`).join("; ");

// Returns the row's buttons, which are created on the first call.
export function buttonsOf(row, count) {
  const cell = row.lastChild;
  while (cell.querySelectorAll("button").length < count) cell.append(document.createElement("button"));
  return cell.querySelectorAll("button");
}
