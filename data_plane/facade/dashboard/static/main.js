// Follows WatchEngines, and hands each reading to the parts of the page.

import { explain, stream } from "./api.js";
import { Chat } from "./chat.js";
import { FleetTable } from "./fleet.js";
import { byId, format, notify, setText } from "./page.js";
import { Plot } from "./plot.js";

const RETRY_MS = 2000;
// Readings come every second. A connection that died in silence would leave the page "live".
const SILENCE_MS = 10000;

// The secret is kept in its field alone, so a reload forgets it.
const secret = () => byId("admin-secret").value.trim();
const table = new FleetTable(secret);
const chat = new Chat();
const [tokens, rate, latency] = ["tokens", "rate", "latency"].map((id) => new Plot(byId(id)));

async function watch() {
  const silence = new AbortController();
  let timer, before;
  const expectReading = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(), SILENCE_MS);
  };
  try {
    expectReading();
    const readings = stream("engines:watch", { secret: secret(), signal: silence.signal });
    for await (const { engines, totals } of readings) {
      expectReading();
      connection("live", "good", "");
      showFleet(engines, totals);
      if (before) plot(before, totals);
      before = totals;
    }
  } catch (error) {
    if (error.unauthenticated) return askForSecret();
    connection("offline", "bad", `${explain(error)}. Trying again.`);
  } finally {
    clearTimeout(timer);
  }
  for (const each of [tokens, rate, latency]) each.add(null);
  setTimeout(watch, RETRY_MS);
}

function connection(word, tone, trouble) {
  setText(byId("connection"), word);
  byId("connection").dataset.tone = tone;
  byId("overview").classList.toggle("stale", word !== "live");
  notify(byId("trouble"), trouble);
}

function askForSecret() {
  connection("locked", "wary", secret() ? "That is not the admin secret." : "");
  byId("admin-form").hidden = false;
  byId("admin-secret").select();
}

function showFleet(engines, totals) {
  const ready = engines.filter((engine) => engine.state === "ready");
  setText(byId("ready"), `${ready.length} of ${engines.length}`);
  for (const name of ["running", "waiting", "requests", "failures"]) {
    setText(byId(name), format(totals[name]));
  }
  const minutes = Math.floor(seconds(totals.uptime) / 60);
  const age = minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h`;
  setText(byId("uptime"), `Counts and plots are of one replica, up ${age}`);
  table.show(engines);
  const models = engines.flatMap((engine) => engine.profile.models.map((model) => model.name));
  chat.offer([...new Set(models)].sort());
}

function plot(before, now) {
  const gained = (name) => Number(now[name]) - Number(before[name]);
  const passed = (name) => seconds(now[name]) - seconds(before[name]);
  tokens.add(gained("outputTokens") / passed("uptime"));
  rate.add(gained("requests") / passed("uptime"));
  const firsts = gained("firstTokens");
  latency.add(firsts ? (1000 * passed("firstTokenTime")) / firsts : null);
}

const seconds = (duration) => parseFloat(duration ?? "0s");

byId("admin-form").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("admin-form").hidden = true;
  watch();
});
watch();
