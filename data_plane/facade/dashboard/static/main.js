// Polls the fleet's state and passes it to each section of the page.

import { admin, explain } from "./api.js";
import { showBatches } from "./batches.js";
import { Chat } from "./chat.js";
import { Engines } from "./engines.js";
import { Keys } from "./keys.js";
import { showModels } from "./models.js";
import { showEvents, showProblems } from "./notices.js";
import { byId, notify, repeat, setText } from "./page.js";
import { Plots } from "./plots.js";
import { Requests } from "./requests.js";
import { showTeams } from "./teams.js";
import { Usage } from "./usage.js";
import { counted, format } from "./format.js";

// Poll instead of streaming: a browser allows only six connections per host, across all tabs.
const [FLEET_MS, SLOW_MS, RARE_MS] = [1000, 3000, 10000];

let isLocked = false;
takeSecretFromLink();
const readFleet = repeat(FLEET_MS, fleet);
const readPlots = repeat(SLOW_MS, async () => isLocked || plots.read().catch(() => {}));
const [engines, plots] = [new Engines(readFleet), new Plots(readPlots)];
const mayRead = () => !isLocked;
const requests = new Requests(SLOW_MS, mayRead);
const [usage, keys] = [new Usage(RARE_MS, mayRead), new Keys(RARE_MS, mayRead)];
new Chat(SLOW_MS);

async function fleet() {
  if (isLocked) return;
  try {
    const [now, { events }] = await Promise.all([admin("fleet"), admin("events")]);
    engines.inPlace(() => {
      connection("live", "good", "");
      show(now, events);
    });
  } catch (error) {
    if (error.unauthenticated) askForSecret();
    else connection("offline", "bad", `${explain(error)}. Trying again.`);
  }
}

function show(now, events) {
  const { totals, replicas } = now;
  const ready = now.engines.filter((engine) => engine.state === "ready").length;
  const facts = [
    `${ready} of ${counted(now.engines.length, "engine")} ready`,
    now.lost.length && `${now.lost.length} lost`,
    `${format(totals.running)} running`,
    `${format(totals.waiting)} waiting`,
    replicas.length > 1 && counted(replicas.length, "replica"),
  ];
  setText(byId("summary"), facts.filter(Boolean).join(" · "));
  if (byId("overview").hidden) queueMicrotask(() => requests.followLink());
  byId("overview").hidden = false;
  showProblems(now);
  showModels(now);
  plots.showFigures(now);
  showEvents(events, now.changes);
  engines.show(now);
  showBatches(now);
  showTeams(now);
}

function connection(word, tone, trouble) {
  setText(byId("connection"), word);
  byId("connection").dataset.tone = tone;
  byId("overview").classList.toggle("stale", word !== "live");
  notify(byId("trouble"), trouble);
}

function askForSecret() {
  isLocked = true;
  connection("locked", "wary", byId("admin-secret").value ? "That is not the admin secret." : "");
  byId("admin-form").hidden = false;
  byId("admin-secret").select();
}

// `tokenplane dashboard` prints a link with the secret in its fragment.
function takeSecretFromLink() {
  const secret = new URLSearchParams(location.hash.slice(1)).get("admin-secret");
  if (secret === null) return false;
  byId("admin-secret").value = secret;
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

function unlock() {
  byId("admin-form").hidden = true;
  isLocked = false;
  readFleet();
  readPlots();
  for (const section of [requests, usage, keys]) section.refresh();
}

byId("admin-form").addEventListener("submit", (event) => {
  event.preventDefault();
  unlock();
});
// Pasting the link into an open page changes only the fragment, which does not reload it.
addEventListener("hashchange", () => takeSecretFromLink() && unlock());
