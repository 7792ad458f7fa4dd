// A line plot of the latest readings, one a second.

import { format, fromTemplate, setText } from "./page.js";

const READINGS = 61;
// The plot's frame, as the template draws it.
const [WIDTH, TOP, BOTTOM] = [300, 14, 94];

export class Plot {
  #values = [];

  constructor(figure) {
    this.svg = figure.appendChild(fromTemplate("plot"));
    this.output = figure.querySelector("output");
    this.svg.ariaLabel = figure.querySelector("figcaption").firstChild.textContent.trim();
    setText(this.svg.querySelector(".since"), `${READINGS - 1} s ago`);
  }

  // A null leaves a gap.
  add(value) {
    this.#values = [...this.#values, value].slice(-READINGS);
    const top = roundUp(Math.max(1, ...this.#values));
    const runs = this.#runs(top);
    const area = (run) => `M${run[0][0]},${BOTTOM}L${run.join(" ")}V${BOTTOM}Z`;
    // The step of no length shows a lone reading as a dot.
    const line = (run) => `M${run.join(" ")}h0`;
    this.svg.querySelector(".area").setAttribute("d", runs.map(area).join(""));
    this.svg.querySelector(".line").setAttribute("d", runs.map(line).join(""));
    setText(this.svg.querySelector(".top"), format(top));
    setText(this.output, value === null ? "–" : format(value));
  }

  #runs(top) {
    const runs = [[]];
    this.#values.forEach((value, index) => {
      const x = (WIDTH * (index + READINGS - this.#values.length)) / (READINGS - 1);
      if (value === null) runs.push([]);
      else runs.at(-1).push([x, BOTTOM - ((BOTTOM - TOP) * value) / top]);
    });
    return runs.filter((run) => run.length);
  }
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 5, 10].find((step) => step * power >= value) * power;
}
