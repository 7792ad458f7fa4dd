// DOM and polling helpers.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

// Skips unchanged text, because rewriting it would clear the user's selection.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function notify(element, text) {
  setText(element, text);
  element.hidden = !text;
}

// Without an `href`, the anchor is plain text.
export function setLink(anchor, { text, href, title = "" }) {
  setText(anchor, text);
  anchor.title = title;
  if (!href) anchor.removeAttribute("href");
  else if (anchor.getAttribute("href") !== href) anchor.href = href;
}

// Each line is { text, time, tone, link }. Only the text is required.
export function setLines(list, lines) {
  while (list.children.length > lines.length) list.lastChild.remove();
  lines.forEach(({ text, time = "", tone = "", link }, index) => {
    const item = list.children[index] ?? list.appendChild(fromTemplate("line"));
    setText(item.children[0], time);
    setText(item.children[1], text);
    setLink(item.children[2], link || { text: "" });
    item.dataset.tone = tone;
  });
}

// Each option is [value, label]. Unchanged options are kept, so an open dropdown stays open.
export function setOptions(select, options, chosen) {
  const before = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(before) === JSON.stringify(options)) return;
  select.replaceChildren(...options.map(([x, label]) => new Option(label, x, false, x === chosen)));
}

// Runs `step` now and then every `pause` ms while the tab is visible. Returns a function that
// triggers the next run immediately.
export function repeat(pause, step) {
  let timer = setTimeout(run);
  let [isRunning, isRerunDue] = [false, false];
  async function run() {
    if (isRunning) return void (isRerunDue = true);
    clearTimeout(timer);
    [isRunning, isRerunDue] = [true, false];
    try {
      await step();
    } finally {
      isRunning = false;
      if (!document.hidden) timer = setTimeout(run, isRerunDue ? 0 : pause);
    }
  }
  document.addEventListener("visibilitychange", () => document.hidden || run());
  return run;
}

// Like `repeat`, for an expensive step that is needed only while `element` is on the screen.
export function repeatInView(element, pause, step) {
  let isInView = false;
  const run = repeat(pause, async () => isInView && step());
  new IntersectionObserver((entries) => {
    isInView = entries.at(-1).isIntersecting;
    if (isInView) run();
  }).observe(element);
  return run;
}
