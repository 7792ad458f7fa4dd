// Plots of rates and latencies. The control plane keeps the history, so a reload loses nothing.

import { admin } from "./api.js";
import { byId, fromTemplate, setOptions, setText } from "./page.js";
import { format } from "./format.js";

// The plot area's coordinates, matching the SVG template.
const [WIDTH, TOP, BOTTOM] = [300, 14, 74];
// The control plane counts in periods of at least MIN_STEP seconds.
const [MAX_POINTS, MIN_STEP] = [45, 10];
// Periods under this many seconds are not drawn.
const SHORTEST = 5;

const rateOf = (field) => (period) => Number(period[field]) / Math.max(period.seconds, 1);
const firstToken = (period) => (period.firstToken ? 1000 * period.firstToken.p50 : null);

const MEASURES = { tokens: rateOf("outputTokens"), rate: rateOf("requests"), latency: firstToken };

export class Plots {
  // `refresh` triggers another call of `read`.
  constructor(refresh) {
    for (const id of Object.keys(MEASURES)) {
      const svg = byId(id).appendChild(fromTemplate("plot"));
      svg.ariaLabel = byId(id).querySelector("figcaption").firstChild.textContent.trim();
    }
    for (const id of ["plotted", "span"]) byId(id).addEventListener("change", refresh);
  }

  // The figures above the plots cover the same period as the models table, whatever is plotted.
  showFigures({ models, recent }) {
    const options = [["", "All models"], ...models.map(({ name }) => [name, name])];
    setOptions(byId("plotted"), options, byId("plotted").value);
    const period = models.find(({ name }) => name === byId("plotted").value)?.recent ?? recent;
    for (const [id, measure] of Object.entries(MEASURES)) {
      const figure = measure(period);
      setText(byId(id).querySelector("output"), figure === null ? "–" : format(figure));
    }
  }

  async read() {
    const [model, seconds] = [byId("plotted").value, Number(byId("span").value)];
    const points = Math.min(MAX_POINTS, seconds / MIN_STEP);
    const step = seconds / points;
    const query = new URLSearchParams({ model, span: `${seconds}s`, step: `${step}s` });
    const periods = (await admin(`history?${query}`)).allModels;
    const whole = periods.filter((period) => period.seconds >= SHORTEST);
    const shown = (whole.length ? whole : periods).slice(-points);
    for (const [id, measure] of Object.entries(MEASURES)) {
      setText(byId(id).querySelector(".since"), `${seconds / 60} min ago`);
      draw(byId(id), shown.map(measure), points);
    }
  }
}

// A null leaves a gap.
function draw(figure, values, points) {
  const top = roundUp(Math.max(0, ...values) || 1);
  const runs = [[]];
  values.forEach((value, index) => {
    const x = (WIDTH * (index + points - values.length)) / (points - 1);
    if (value === null) runs.push([]);
    else runs.at(-1).push([x, BOTTOM - ((BOTTOM - TOP) * value) / top]);
  });
  const drawn = runs.filter((run) => run.length);
  const area = (run) => `M${run[0][0]},${BOTTOM}L${run.join(" ")}V${BOTTOM}Z`;
  // The zero-length segment makes a single point visible as a dot.
  const line = (run) => `M${run.join(" ")}h0`;
  figure.querySelector(".area").setAttribute("d", drawn.map(area).join(""));
  figure.querySelector(".line").setAttribute("d", drawn.map(line).join(""));
  setText(figure.querySelector(".top"), format(top));
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 5, 10].find((step) => step * power >= value) * power;
}
