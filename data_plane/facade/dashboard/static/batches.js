// Background work: the unfinished batches, and the capacity that batch and flex requests use.

import { byId, setText } from "./page.js";
import { numbers, Table } from "./table.js";
import { counted, format, percent, period } from "./format.js";

const ended = ({ counts }) => counts.completed + counts.failed;

const table = new Table(byId("batches"), [
  {
    label: "Batch",
    text: (x) => x.name,
    note: (x) => [x.team, x.model].filter(Boolean).join(" · "),
    style: "name",
  },
  {
    label: "State",
    text: (x) => x.state.replace("BATCH_STATE_", "").replace("_", " ").toLowerCase(),
    note: (x) => x.waitingFor && `waiting for ${x.waitingFor}`,
    tone: (x) => x.waitingFor && "wary",
  },
  numbers("Done", (x) => ended(x) / x.counts.total, percent, {
    note: (x) => x.counts.total && `${format(ended(x))} of ${format(x.counts.total)}`,
  }),
  numbers("Failed", (x) => x.counts.failed, format, { tone: (x) => x.counts.failed && "wary" }),
  numbers("Tokens/s", (x) => x.tokensPerSecond, format),
  numbers("Time left", (x) => parseFloat(x.timeLeft), (left) => (left >= 0 ? period(left) : "–")),
]);

export function showBatches({ batches, totals: { background } }) {
  const isActive = background?.running || background?.waiting;
  byId("batches-card").hidden = !batches.length && !isActive;
  const facts = background && [
    `${percent(background.share)} of the fleet's capacity`,
    `${format(background.running)} running`,
    `${format(background.waiting)} waiting`,
    counted(background.preemptions, "preemption"),
  ];
  setText(byId("background"), facts?.join(" · ") ?? "");
  const none = { total: 0, completed: 0, failed: 0 };
  table.show(batches.map(({ batch, ...status }) => ({ ...status, ...batch, counts: batch.counts ?? none, name: batch.id })));
}
