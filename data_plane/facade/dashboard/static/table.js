// A table that sorts by any column. Its rows are updated in place.

import { fromTemplate, setLink, setText } from "./page.js";
import { format, naturally } from "./format.js";

// A column has a label, and a function `text` of a row's item. It may also have the functions
// `note` (a second line), `link` (the note's target), `tone` and `order` (a number to sort by), and
// a `style`.
export class Table {
  #rows = new Map();
  #items = [];
  #sorted = { index: 0, sign: 1 };

  // `decorate` is called with each row and its item, or with null once the item is removed.
  // `sortedBy` is the label of the column to sort by at first. Only `limit` rows are displayed.
  constructor(element, columns, { decorate = () => {}, sortedBy, limit = Infinity } = {}) {
    Object.assign(this, { element, columns, decorate, limit });
    this.head = element.createTHead().insertRow();
    this.body = element.createTBody();
    columns.forEach(({ label, style = "" }, index) => {
      const heading = this.head.appendChild(document.createElement("th"));
      heading.className = style;
      if (!label) return;
      const button = heading.appendChild(document.createElement("button"));
      button.append(label);
      button.addEventListener("click", () => this.#sortBy(index));
    });
    this.head.cells[0].ariaSort = "ascending";
    if (sortedBy) this.#sortBy(columns.findIndex(({ label }) => label === sortedBy));
  }

  // A sentence about the items beyond the limit, or "".
  get overflow() {
    const more = this.#items.length - this.limit;
    return more > 0 ? `${format(more)} more are not shown. Sort or filter to find them.` : "";
  }

  // Items are identified by name. While the table is hovered, rows are not moved or removed.
  show(items, mayMove = !this.body.matches(":hover") || matchMedia("(hover: none)").matches) {
    this.#items = items;
    const shown = this.#inOrder(items).slice(0, this.limit);
    const names = new Set(shown.map((item) => item.name));
    for (const [name, row] of this.#rows) {
      row.classList.toggle("gone", !names.has(name));
      if (names.has(name)) continue;
      this.decorate(row, null);
      if (mayMove && this.#rows.delete(name)) row.remove();
    }
    shown.forEach((item, index) => {
      const row = this.#rows.get(item.name) ?? this.#newRow(item.name);
      const there = this.body.children[index];
      if (mayMove && there !== row) this.body.insertBefore(row, there);
      this.#fill(row, item);
    });
    this.element.hidden = !this.#rows.size;
  }

  #sortBy(index) {
    const first = this.columns[index].order ? -1 : 1;
    const sign = index === this.#sorted.index ? -this.#sorted.sign : first;
    this.head.cells[this.#sorted.index].ariaSort = null;
    this.head.cells[index].ariaSort = sign > 0 ? "ascending" : "descending";
    this.#sorted = { index, sign };
    this.show(this.#items, true);
  }

  #inOrder(items) {
    const { text, order } = this.columns[this.#sorted.index];
    const compare = (a, b) =>
      order ? (order(a) || 0) - (order(b) || 0) : naturally(text(a), text(b));
    return items.toSorted((a, b) => this.#sorted.sign * compare(a, b) || naturally(a.name, b.name));
  }

  #newRow(name) {
    const row = this.body.insertRow();
    for (const { label, style = "" } of this.columns) {
      const cell = row.appendChild(fromTemplate("cell"));
      cell.className = style;
      cell.dataset.label = label;
    }
    this.#rows.set(name, row);
    return row;
  }

  #fill(row, item) {
    this.columns.forEach(({ text, note, link, tone }, index) => {
      const [main, small] = row.cells[index].children;
      const words = note?.(item) || "";
      setText(main, text(item));
      setLink(small.firstChild, { text: words, title: words, href: words && link?.(item) });
      main.dataset.tone = tone?.(item) || "";
    });
    this.decorate(row, item);
  }
}

// The items for which one of `wordsOf(item)` contains the text of the input field `filter`.
export function matching(filter, items, wordsOf) {
  const wanted = filter.value.trim().toLowerCase();
  return items.filter((item) => wordsOf(item).some((words) => words.toLowerCase().includes(wanted)));
}

// Defines a numeric column.
export const numbers = (label, order, text, more) => ({
  label,
  order,
  text: (item) => text(order(item)),
  style: "number",
  ...more,
});
