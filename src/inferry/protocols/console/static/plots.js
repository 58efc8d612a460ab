// The last minute's load, from the differences between the server's totals.

import { drawing, element } from "./dom.js";
import { figure } from "./figures.js";

const POINTS = 60;
const [WIDTH, HEIGHT] = [240, 48];

// A mean over nothing is no figure at all, and leaves a gap.
const mean = (sum, count) => (count > 0 ? sum / count : null);
const MEASURES = [
  ["Requests", "/s", (gain, _, seconds) => gain("requests") / seconds],
  ["Mean latency", "ms", (gain) => mean(1000 * gain("seconds"), gain("requests"))],
  ["Queue depth", "waiting", (_, totals) => totals.waiting ?? 0],
  ["Batch size", "mean", (gain) => mean(gain("rows"), gain("batches"))],
];

export class Plots {
  #last;
  #plots = MEASURES.map(([title, unit]) => new Plot(title, unit));

  constructor(parent) {
    parent.append(...this.#plots.map((plot) => plot.card));
  }

  /** A second in which the server gave no figures. */
  skip() {
    this.#last = undefined;
    for (const plot of this.#plots) plot.add(null);
  }

  add(now) {
    const before = this.#last;
    this.#last = now;
    if (!before || now.clock <= before.clock) return;
    // A total falls when a model is unloaded, or the server is restarted.
    const gain = (name) => Math.max(0, (now.totals[name] ?? 0) - (before.totals[name] ?? 0));
    MEASURES.forEach(([, , read], i) => {
      this.#plots[i].add(read(gain, now.totals, now.clock - before.clock));
    });
  }
}

class Plot {
  #values = Array(POINTS).fill(null);
  #now = element("strong", {}, "–");
  #peak = element("small");
  #area = drawing("path", { class: "area" });
  #line = drawing("path", { class: "line" });

  constructor(title, unit) {
    const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
    this.card = element(
      "figure.card",
      {},
      element("figcaption", {}, title),
      element("p", {}, this.#now, ` ${unit}`),
      this.#peak,
      drawing("svg", { ...frame, "aria-hidden": true }, this.#area, this.#line),
    );
  }

  add(value) {
    this.#values = [...this.#values.slice(1), value];
    const peak = Math.max(...this.#values);
    this.#now.textContent = value === null ? "–" : figure(value);
    this.#peak.textContent = peak ? `peak ${figure(peak)}` : "";
    const runs = [[]];
    this.#values.forEach((each, i) => {
      const y = HEIGHT - 2 - (each / (peak || 1)) * (HEIGHT - 6);
      if (each === null) runs.push([]);
      else runs.at(-1).push([(i * WIDTH) / (POINTS - 1), y]);
    });
    const drawn = runs.filter((run) => run.length);
    const line = (run) => `M${run.join("L")}h0`;
    const area = (run) => `${line(run)}V${HEIGHT}H${run[0][0]}Z`;
    this.#line.setAttribute("d", drawn.map(line).join(""));
    this.#area.setAttribute("d", drawn.map(area).join(""));
  }
}
