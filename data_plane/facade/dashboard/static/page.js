// Reading and writing the page.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

// Writing the same text again would undo the operator's selection.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function notify(element, text) {
  setText(element, text);
  element.hidden = !text;
}

// Each line is { text, time, tone }, of which only the text is needed.
export function setLines(list, lines) {
  while (list.children.length > lines.length) list.lastChild.remove();
  lines.forEach(({ text, time = "", tone = "" }, index) => {
    const item = list.children[index] ?? list.appendChild(fromTemplate("line"));
    setText(item.firstChild, time);
    setText(item.lastChild, text);
    item.dataset.tone = tone;
  });
}

// Each option is [value, label]. Making them anew would close an open list.
export function setOptions(select, options, chosen) {
  const before = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(before) === JSON.stringify(options)) return;
  select.replaceChildren(...options.map(([x, label]) => new Option(label, x, false, x === chosen)));
}

// Runs a step soon, and then after each pause while the tab is in view. Gives what hurries it.
export function repeat(pause, step) {
  let timer = setTimeout(run);
  let [isRunning, isHurried] = [false, false];
  async function run() {
    if (isRunning) return void (isHurried = true);
    clearTimeout(timer);
    [isRunning, isHurried] = [true, false];
    try {
      await step();
    } finally {
      isRunning = false;
      if (!document.hidden) timer = setTimeout(run, isHurried ? 0 : pause);
    }
  }
  document.addEventListener("visibilitychange", () => document.hidden || run());
  return run;
}
