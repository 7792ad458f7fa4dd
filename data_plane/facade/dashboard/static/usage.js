// Token usage by key or subject, team or model: the rows of `tokenplane usage`, summed.

import { admin, explain } from "./api.js";
import { byId, notify, repeatInView } from "./page.js";
import { matching, numbers, Table } from "./table.js";
import { format, percent } from "./format.js";

const COUNTS = ["requests", "promptTokens", "cachedTokens", "outputTokens", "backgroundTokens", "chargedTokens"];

// For each grouping, a row's title and its second line.
const GROUPINGS = {
  key: ({ key, team, isSubject }) => [
    key || "(not recorded by key)",
    [isSubject && "JWT subject", key !== team && `team ${team}`].filter(Boolean).join(" · "),
  ],
  team: ({ team }) => [team, ""],
  model: ({ model }) => [model, ""],
};

const count = (label, field, more) => numbers(label, (row) => row[field], format, more);

const COLUMNS = [
  { label: "Used by", text: (row) => row.title, note: (row) => row.about, style: "name" },
  count("Requests", "requests"),
  count("Prompt", "promptTokens", {
    note: (row) => row.promptTokens && `${percent(row.cachedTokens / row.promptTokens)} cached`,
  }),
  count("Output", "outputTokens"),
  count("Background", "backgroundTokens"),
  count("Charged", "chargedTokens"),
];

export class Usage {
  #all = [];
  #table = new Table(byId("usage"), COLUMNS, { sortedBy: "Charged", limit: 100 });

  constructor(pause, mayRead) {
    this.refresh = repeatInView(byId("usage-card"), pause, async () => mayRead() && this.#read());
    for (const id of ["usage-by", "usage-days"]) byId(id).addEventListener("change", this.refresh);
    byId("usage-filter").addEventListener("input", () => this.#draw());
  }

  async #read() {
    const [by, days] = [byId("usage-by").value, byId("usage-days").value];
    try {
      const query = new URLSearchParams({ days, byKey: by === "key", sumDays: true });
      const { usage, partial } = await admin(`usage?${query}`);
      this.#all = summed(usage, GROUPINGS[by]);
      notify(byId("usage-partial"), partial);
      this.#draw();
    } catch (error) {
      notify(byId("usage-partial"), `Cannot read the usage: ${explain(error)}`);
    }
  }

  #draw() {
    const shown = matching(byId("usage-filter"), this.#all, (row) => [row.title, row.about]);
    const none = this.#all.length ? "No usage matches the filter." : "No usage in this period.";
    this.#table.show(shown, true);
    notify(byId("usage-note"), shown.length ? this.#table.overflow : none);
  }
}

function summed(rows, labelsOf) {
  const totals = new Map();
  for (const row of rows) {
    const [title, about] = labelsOf(row);
    const name = JSON.stringify([title, about]);
    const total = totals.get(name) ?? totals.set(name, { name, title, about }).get(name);
    for (const field of COUNTS) total[field] = (total[field] ?? 0) + Number(row[field]);
  }
  return [...totals.values()];
}
