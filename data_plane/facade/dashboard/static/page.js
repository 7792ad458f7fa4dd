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

export function format(value) {
  return Number(value).toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}
