// The list of slow and failed requests. The list and each timeline have a link: a URL fragment.

import { admin, explain } from "./api.js";
import { byId, repeat, setLines, setText } from "./page.js";
import { showTimeline, toneOf } from "./timeline.js";
import { clock, span } from "./format.js";

const PREFIX = "TIMELINE_FILTER_";

const link = (fields) => `#${new URLSearchParams(fields)}`;

// Takes a ListTimelinesRequest.
export const listLink = ({ filter, model }) =>
  link({ requests: filter.replace(PREFIX, "").toLowerCase(), ...(model && { model }) });

export class Requests {
  #model = "";
  #shownQuery = "";

  // The list is refreshed every `pause` milliseconds, while `mayRead()` is true.
  constructor(pause, mayRead) {
    this.refresh = repeat(pause, async () => mayRead() && this.#read());
    byId("request-filter").addEventListener("change", this.refresh);
    byId("request-model").addEventListener("click", () => this.#setModel(""));
    byId("timeline-form").addEventListener("submit", (event) => {
      event.preventDefault();
      showTimeline(byId("request-id").value.trim());
    });
    addEventListener("hashchange", () => this.followLink());
    // A link to the current fragment causes no hashchange event.
    addEventListener("click", (event) => event.target.href === location.href && this.followLink());
  }

  async followLink() {
    const fields = new URLSearchParams(location.hash.slice(1));
    if (fields.has("request")) {
      byId("request-id").value = fields.get("request");
      await showTimeline(fields.get("request"));
      byId("timeline").scrollIntoView({ block: "nearest" });
    } else if (["failed", "slowest"].includes(fields.get("requests"))) {
      byId("request-filter").value = fields.get("requests");
      this.#setModel(fields.get("model") ?? "");
      byId("requests-card").scrollIntoView({ block: "nearest" });
    }
  }

  #setModel(model) {
    this.#model = model;
    setText(byId("request-model"), `Only ${model} ✕`);
    byId("request-model").hidden = !model;
    this.refresh();
  }

  async #read() {
    const filter = PREFIX + byId("request-filter").value.toUpperCase();
    const query = String(new URLSearchParams({ filter, model: this.#model }));
    let lines;
    try {
      lines = (await admin(`timelines?${query}`)).timelines.map(lineOf);
    } catch (error) {
      lines = [{ text: explain(error), tone: "bad" }];
    }
    // New requests must not replace the link that is about to be clicked.
    const isHovered = byId("requests").querySelector("a[href]:hover") && matchMedia("(hover)").matches;
    if (isHovered && query === this.#shownQuery) return;
    this.#shownQuery = query;
    setLines(byId("requests"), lines.length ? lines : [{ text: "No recent request matches." }]);
  }
}

function lineOf(timeline) {
  const { requestId, team, model, askedModel, firstToken, duration } = timeline;
  const facts = [
    team,
    model || askedModel,
    firstToken && `TTFT ${span(firstToken)}`,
    `${span(duration)} in all`,
    timeline.outcome,
  ];
  return {
    time: clock(timeline.time),
    text: facts.filter(Boolean).join(" · "),
    tone: timeline.outcome === "ok" ? "wary" : toneOf(timeline),
    link: requestId && { text: "Timeline", href: link({ request: requestId }), title: requestId },
  };
}
