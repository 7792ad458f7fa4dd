// The teams table: usage and limits per team.

import { byId, notify } from "./page.js";
import { numbers, Table } from "./table.js";
import { format } from "./format.js";

const count = (label, field, more) => numbers(label, (team) => Number(team[field]), format, more);

const table = new Table(byId("teams"), [
  { label: "Team", text: (team) => team.name, style: "name" },
  count("Running", "running"),
  count("Waiting", "waiting", { tone: (team) => team.waiting && "wary" }),
  count("Requests", "requestsToday"),
  count("Tokens", "tokensToday", {
    note: (team) => team.tokensPerDay > 0 && `of ${format(team.tokensPerDay)}`,
  }),
  count("This month", "tokensThisMonth", {
    note: (team) => team.tokensPerMonth > 0 && `of ${format(team.tokensPerMonth)}`,
  }),
  count("Rate limited", "refusedToday", { tone: (team) => team.refusedToday > 0 && "wary" }),
]);

export function showTeams({ teams, usagePartial }) {
  byId("teams-card").hidden = !teams.length;
  notify(byId("teams-partial"), usagePartial);
  table.show(teams);
}
