// Draws what the Rust side reports.

import init, { train } from "./torch_browser.js";

const STEPS = 160;
const [BLUE, ORANGE] = ["#1f6feb", "#d9730d"];
const element = (id) => document.getElementById(id);

// Each line is a name, a colour and a value for each step so far.
function plot(id, lines) {
  const { width, height } = element(id);
  const pen = element(id).getContext("2d");
  const top = 1.25 * Math.max(...lines.flatMap(([, , values]) => values));
  const x = (step) => 44 + ((width - 60) * step) / STEPS;
  const y = (value) => height - 20 - ((height - 30) * value) / top;
  pen.reset();
  pen.font = "11px system-ui, sans-serif";
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    pen.fillStyle = "#dde2e8";
    pen.fillRect(x(0), y(share * top), x(STEPS) - x(0), 1);
    pen.fillStyle = "#59636e";
    pen.fillText(Number((share * top).toPrecision(3)), 0, y(share * top) + 4);
    pen.fillText(share * STEPS, x(share * STEPS) - 6, height - 4);
  }
  lines.forEach(([name, colour, values], at) => {
    pen.fillStyle = pen.strokeStyle = colour;
    pen.fillText(name, x(0) + 6 + 50 * at, 24);
    pen.lineWidth = 2;
    pen.beginPath();
    values.forEach((value, step) => pen.lineTo(x(step), y(value)));
    pen.stroke();
  });
}

const page = {
  steps: [],

  step(loss, active, pooled, buffers) {
    this.steps.push({ loss, active, pooled, buffers });
    const all = (key, unit = 1) => this.steps.map((step) => step[key] / unit);
    element("status").textContent =
      `Step ${this.steps.length} of ${STEPS}: loss ${loss.toFixed(4)}, ${buffers} buffers created`;
    plot("loss", [["", BLUE, all("loss")]]);
    plot("memory", [["active", BLUE, all("active", 1024)], ["pooled", ORANGE, all("pooled", 1024)]]);
  },

  picture(side, classes, points) {
    const size = element("plane").width;
    const [pen, cell] = [element("plane").getContext("2d"), size / side];
    classes.forEach((p, at) => {
      pen.fillStyle = `rgb(${190 + 60 * p} 215 ${250 - 70 * p})`;
      pen.fillRect((at % side) * cell, Math.floor(at / side) * cell, cell, cell);
    });
    for (let at = 0; 2 * at < points.length; at++) {
      const [x, y] = [0, 1].map((axis) => ((points[2 * at + axis] + 1) * size) / 2);
      pen.fillStyle = at % 2 ? ORANGE : BLUE;
      pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    }
  },

  profile(table, timedKernels, html) {
    this.timedKernels = timedKernels;
    element("table").textContent = table;
    element("report").href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
    element("report").hidden = false;
  },
};

// What the run saw, or why it stopped.
export const finished = init()
  .then(() => train(page, STEPS))
  .then(
    () => ({ steps: page.steps, timedKernels: page.timedKernels }),
    (error) => ({ error: (element("status").textContent = error.message) }),
  );
