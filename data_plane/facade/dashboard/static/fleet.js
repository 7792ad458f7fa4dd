// The table of engines, with their drain and resume buttons.

import { call, explain } from "./api.js";
import { byId, format, fromTemplate, notify, setText } from "./page.js";

const TONES = { ready: "good", unhealthy: "bad", stalled: "bad", tripped: "bad" };

export class FleetTable {
  // Rows are updated in place, so that a button does not vanish under a click.
  #rows = new Map();

  constructor(secret) {
    this.secret = secret;
    byId("filter").addEventListener("input", () => this.#filter());
  }

  show(engines) {
    const names = new Set(engines.map((engine) => engine.profile.name));
    for (const [name, row] of this.#rows) {
      if (names.has(name)) continue;
      row.remove();
      this.#rows.delete(name);
    }
    const body = byId("engines");
    engines.forEach((engine, index) => {
      const row = this.#rows.get(engine.profile.name) ?? this.#newRow(engine.profile.name);
      if (body.children[index] !== row) body.insertBefore(row, body.children[index] ?? null);
      fill(row, engine);
    });
    byId("no-engines").hidden = engines.length > 0;
    this.#filter();
  }

  #newRow(name) {
    const row = fromTemplate("engine-row");
    const button = row.querySelector("button");
    button.addEventListener("click", async () => {
      const action = button.value;
      button.disabled = true;
      try {
        const path = `engines/${encodeURIComponent(name)}:${action}`;
        fill(row, (await call(path, { secret: this.secret(), body: {} })).engine);
        notify(byId("command-error"), "");
      } catch (error) {
        notify(byId("command-error"), `Cannot ${action} ${name}: ${explain(error)}`);
      }
      button.disabled = false;
    });
    this.#rows.set(name, row);
    return row;
  }

  #filter() {
    const wanted = byId("filter").value.toLowerCase();
    const rows = [...this.#rows.values()];
    for (const row of rows) {
      const words = [...row.querySelectorAll(".name, .about, .state, .role, .models")];
      row.hidden = !words.some((word) => word.textContent.toLowerCase().includes(wanted));
    }
    byId("no-match").hidden = !rows.length || rows.some((row) => !row.hidden);
  }
}

function fill(row, engine) {
  const { profile, condition } = engine;
  const attempts = engine.leases + (engine.elsewhere?.attempts ?? 0);
  const texts = {
    name: profile.name,
    about: [profile.kind, profile.weightsVersion].filter(Boolean).join(" · "),
    state: engine.state,
    why: condition?.trouble || (engine.withoutPartner ? "no partner" : ""),
    role: { ROLE_PREFILL: "prefill", ROLE_DECODE: "decode" }[profile.role] ?? "mixed",
    models: profile.models.map((model) => model.name).join(", "),
    load: profile.capacity ? `${attempts} of ${profile.capacity}` : `${attempts}`,
    tokens: format(Number(engine.activeTokens) + Number(engine.elsewhere?.activeTokens ?? 0)),
    speed: engine.prefillSpeed ? format(engine.prefillSpeed) : "–",
  };
  for (const [name, text] of Object.entries(texts)) setText(row.querySelector(`.${name}`), text);
  row.querySelector(".state").dataset.tone = TONES[engine.state] ?? "wary";

  const bar = row.querySelector("progress");
  bar.hidden = !profile.capacity;
  bar.value = profile.capacity ? attempts / profile.capacity : 0;

  const button = row.querySelector("button");
  button.value = condition?.drained ? "resume" : "drain";
  setText(button, condition?.drained ? "Resume" : "Drain");
}
