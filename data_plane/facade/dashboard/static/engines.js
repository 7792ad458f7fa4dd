// The engines table, with its drain and resume buttons.

import { admin, explain } from "./api.js";
import { buttonsOf, missedText, onSubmit, report } from "./commands.js";
import { byId, notify, setText } from "./page.js";
import { matching, numbers, Table } from "./table.js";
import { clock, counted, format, percent } from "./format.js";

const NAMED_MODELS = 2;
const FAULTY = ["unhealthy", "stalled", "tripped"];
const ROLES = { ROLE_PREFILL: "prefill", ROLE_DECODE: "decode" };

const toneOf = ({ state }) =>
  state === "ready" ? "good" : state === "lost" || FAULTY.includes(state) ? "bad" : "wary";

function aboutOf({ models, about }) {
  const more = models.length > NAMED_MODELS ? ` and ${models.length - NAMED_MODELS} more` : "";
  return [models.slice(0, NAMED_MODELS).join(", ") + more, about].filter(Boolean).join(" · ");
}

const COLUMNS = [
  { label: "Name", text: (x) => x.name, note: aboutOf, style: "name" },
  { label: "State", text: (x) => x.state, note: (x) => x.why, tone: toneOf, style: "state" },
  numbers("Load", (x) => x.running, format, {
    text: ({ state, running, capacity }) =>
      state === "lost" ? "–" : `${running}${capacity ? ` of ${capacity}` : ""}`,
    note: (x) => x.tokens > 0 && counted(x.tokens, "token"),
    tone: (x) => x.capacity && x.running >= x.capacity && "wary",
    style: "number load",
  }),
  numbers("KV memory", (x) => x.kvUsage, percent, { style: "number wide" }),
  { label: "", text: () => "", style: "action" },
];

export class Engines {
  #all = [];
  #table = new Table(byId("engines"), COLUMNS, { decorate: (row, x) => this.#setButton(row, x) });
  #commanded = new Set();
  #draining;

  // `refresh` reloads the fleet's state.
  constructor(refresh) {
    this.refresh = refresh;
    byId("filter").addEventListener("input", () => this.#draw(true));
    onSubmit(byId("drain"), () => {
      byId("drain").close();
      this.#command("drain", this.#draining, { reason: byId("drain-reason").value.trim() });
    });
  }

  show({ engines, lost }) {
    this.#all = [...engines.map(attached), ...lost.map(gone)];
    this.#draw();
  }

  // Runs `change`, then scrolls so that a hovered table stays under the pointer.
  inPlace(change) {
    const top = () => byId("engines-card").getBoundingClientRect().top;
    const before = byId("engines").matches(":hover") ? top() : null;
    change();
    if (before !== null) scrollBy(0, top() - before);
  }

  #draw(mayMove) {
    const shown = matching(byId("filter"), this.#all, (x) => [x.name, x.about, x.state, ...x.models]);
    this.#table.show(shown, mayMove);
    byId("no-engines").hidden = this.#all.length > 0;
    byId("no-match").hidden = !this.#all.length || shown.length > 0;
  }

  #setButton(row, engine) {
    const [button] = buttonsOf(row, 1);
    button.disabled = !engine || engine.state === "lost" || this.#commanded.has(engine.name);
    if (!engine) return;
    setText(button, engine.isDrained ? "Resume" : "Drain");
    button.onclick = (event) => {
      if (event.detail > 1) return;
      if (engine.isDrained) this.#command("resume", engine.name, {});
      else this.#confirmDrain(engine);
    };
  }

  #confirmDrain({ name, running, models, state, role }) {
    const ready = this.#all.filter((x) => x.state === "ready" && x.role === role);
    const others = ready.filter((x) => x.name !== name);
    const orphans = models.filter((model) => !others.some((x) => x.models.includes(model)));
    const finishes = running ? `finishes its ${counted(running, "request")}, and ` : "";
    const warning = `It is the last ready ${role ? `${role} ` : ""}engine of ${orphans.join(", ")}.`;
    this.#draining = name;
    setText(byId("drain-title"), `Drain ${name}?`);
    setText(byId("drain-effect"), `It ${finishes}gets no new work until it is resumed.`);
    notify(byId("drain-warning"), state === "ready" && orphans.length ? warning : "");
    byId("drain-reason").value = "";
    byId("drain").showModal();
  }

  async #command(action, name, body) {
    this.#commanded.add(name);
    this.#draw();
    try {
      const { missed } = await admin(`engines/${encodeURIComponent(name)}:${action}`, body);
      report(missedText(missed));
    } catch (error) {
      report(`Cannot ${action} ${name}: ${explain(error)}`);
    }
    await this.refresh();
    this.#commanded.delete(name);
    this.#draw();
  }
}

function attached(engine) {
  const { profile, condition, state } = engine;
  const running = engine.leases + (engine.elsewhere?.attempts ?? 0);
  const role = ROLES[profile.role];
  return {
    name: profile.name,
    about: [profile.kind, role, profile.weightsVersion].filter(Boolean).join(" · "),
    state: state === "drained" && running ? "draining" : state,
    why: condition?.trouble || condition?.drainReason || (engine.withoutPartner && "no partner"),
    models: profile.models.map((model) => model.name),
    role,
    running,
    capacity: profile.capacity,
    tokens: Number(engine.activeTokens),
    kvUsage: engine.load?.kvUsage,
    isDrained: condition?.drained,
  };
}

function gone({ name, models, time, cause }) {
  return { name, models, about: "", state: "lost", why: `${clock(time)}: ${cause}` };
}
