// The table of issued API keys, and the dialogs that create, expire and revoke them.

import { admin, explain } from "./api.js";
import { buttonsOf, missedText, onSubmit, report } from "./commands.js";
import { byId, notify, repeatInView, setOptions, setText } from "./page.js";
import { matching, Table } from "./table.js";
import { clock, format } from "./format.js";

const DAY_MS = 86400000;
const TONES = { active: "good", expired: "wary" };
const LIMITS = {
  maxConcurrency: "requests at once",
  requestsPerMinute: "requests a minute",
  tokensPerMinute: "tokens a minute",
  tokensPerDay: "tokens a day",
  tokensPerMonth: "tokens a month",
};

const limitsOf = ({ limits }) =>
  Object.keys(LIMITS)
    .filter((name) => limits?.[name] > 0)
    .map((name) => `${format(limits[name])} ${LIMITS[name]}`)
    .join(", ");

const timeColumn = (label, field) => ({
  label,
  text: (key) => (key[field] ? clock(key[field]) : "never"),
  order: (key) => (key[field] ? Date.parse(key[field]) : Number.MAX_VALUE),
  style: "time",
});

const COLUMNS = [
  { label: "Key", text: (key) => key.name, note: limitsOf, style: "name" },
  { label: "Team", text: (key) => key.team || "–", style: "team" },
  { label: "State", text: (x) => x.state, note: (x) => x.problem, tone: (x) => TONES[x.state] ?? "bad" },
  timeColumn("Created", "createTime"),
  timeColumn("Expires", "expireTime"),
  { label: "", text: () => "", style: "action" },
];

export class Keys {
  #all = [];
  #table = new Table(byId("keys"), COLUMNS, {
    decorate: (row, key) => this.#setButtons(row, key),
    limit: 100,
  });
  // The name of the key that the open dialog is about.
  #chosen = "";

  constructor(pause, mayRead) {
    this.refresh = repeatInView(byId("keys-card"), pause, async () => mayRead() && this.#read());
    byId("key-filter").addEventListener("input", () => this.#draw(true));
    byId("add-key").addEventListener("click", () => {
      byId("create").firstElementChild.reset();
      byId("create-closes").hidden = Boolean(byId("admin-secret").value) || this.#all.length > 0;
      notify(byId("create-error"), "");
      byId("create").showModal();
    });
    onSubmit(byId("create"), () => this.#create());
    onSubmit(byId("expire"), () => {
      const time = byId("expire-time").value;
      this.#change("expire", ":expire", time ? { expireTime: new Date(time).toISOString() } : {});
    });
    onSubmit(byId("revoke"), () => this.#change("revoke", "", undefined, "DELETE"));

    onSubmit(byId("created"), () => byId("created").close());
    // The key cannot be shown again, so Escape does not dismiss it.
    byId("created").addEventListener("cancel", (event) => event.preventDefault());
    byId("created").addEventListener("close", () => setText(byId("created-key"), ""));
    // Browsers offer the clipboard only on HTTPS and localhost. Elsewhere a click selects the key.
    byId("created-copy").hidden = !navigator.clipboard;
    byId("created-copy").addEventListener("click", async () => {
      await navigator.clipboard.writeText(byId("created-key").textContent);
      setText(byId("created-copy"), "Copied");
    });
  }

  async #read() {
    try {
      const { keys, teams } = await admin("keys");
      const options = [["", "None"], ...teams.map((team) => [team, team])];
      setOptions(byId("create-team"), options, byId("create-team").value);
      this.#all = keys;
      this.#draw();
    } catch (error) {
      notify(byId("keys-note"), `Cannot list the keys: ${explain(error)}`);
    }
  }

  #draw(mayMove) {
    const shown = matching(byId("key-filter"), this.#all, (x) => [x.name, x.team, x.state]);
    const none = this.#all.length
      ? "No key matches the filter."
      : "No key has been issued. The keys of the config file are not listed here.";
    this.#table.show(shown, mayMove);
    notify(byId("keys-note"), shown.length ? this.#table.overflow : none);
  }

  #setButtons(row, key) {
    const buttons = buttonsOf(row, 2);
    ["Expire", "Revoke"].forEach((verb, index) => {
      const [button, id] = [buttons[index], verb.toLowerCase()];
      setText(button, verb);
      button.disabled = !key;
      button.onclick = (event) => {
        if (event.detail > 1) return;
        this.#chosen = key.name;
        byId(id).firstElementChild.reset();
        setText(byId(`${id}-title`), `${verb} ${key.name}?`);
        byId(id).showModal();
      };
    });
  }

  async #create() {
    const [days, daily] = [byId("create-days").value, byId("create-daily").value];
    const body = {
      name: byId("create-name").value.trim(),
      team: byId("create-team").value,
      ...(days && { expireTime: new Date(Date.now() + days * DAY_MS).toISOString() }),
      ...(daily && { limits: { tokensPerDay: Number(daily) } }),
    };
    byId("create-confirm").disabled = true;
    try {
      const { key, name, missed } = await admin("keys", body);
      byId("create").close();
      setText(byId("created-title"), `The key of ${name}`);
      setText(byId("created-key"), key);
      setText(byId("created-copy"), "Copy");
      notify(byId("created-missed"), missedText(missed));
      byId("created").showModal();
    } catch (error) {
      notify(byId("create-error"), explain(error));
    }
    byId("create-confirm").disabled = false;
    this.refresh();
  }

  async #change(action, suffix, body, method) {
    const name = this.#chosen;
    byId(action).close();
    try {
      const { missed } = await admin(`keys/${encodeURIComponent(name)}${suffix}`, body, method);
      report(missedText(missed));
    } catch (error) {
      report(`Cannot ${action} ${name}: ${explain(error)}`);
    }
    this.refresh();
  }
}
