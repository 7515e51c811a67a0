// Uses a profile's page as a reader would, and leaves what it saw in the page. It runs before the
// page's own script, to see what that writes on each canvas.
const written = new Map(), fillText = CanvasRenderingContext2D.prototype.fillText, errors = [];
CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
  written.set(this.canvas, [...(written.get(this.canvas) ?? []), { text, x, right: x + this.measureText(text).width }]);
  fillText.call(this, text, x, y);
};
addEventListener("error", (event) => errors.push(event.message));

addEventListener("load", async () => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const texts = (selector, within) => all(selector, within).map((each) => each.textContent);
  const names = () => texts("#rows td:first-child");
  const colours = (canvas) => new Set(new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer)).size;
  const press = (title, within) => all("button", within).find((button) => button.textContent === title).click();
  const after = (action, canvas) => (written.clear(), action(), written.get(canvas) ?? []);
  const ticks = (labels) => labels.filter(({ text }) => text.startsWith("|"));
  const wheel = (ctrlKey) => $("#timeline").dispatchEvent(new WheelEvent("wheel", { deltaY: -1000, clientX: 400, ctrlKey, cancelable: true }));
  // The tooltip for a place on a canvas, which is scrolled to the bottom of the window.
  const hover = (canvas, across, down) => {
    canvas.scrollIntoView(false);
    const { left, top, width, height } = canvas.getBoundingClientRect();
    canvas.dispatchEvent(new MouseEvent("mousemove", { clientX: left + across * width, clientY: top + down * height, bubbles: true }));
    const tip = $("#tip").getBoundingClientRect();
    if (tip.left < 0 || tip.top < 0 || tip.right > innerWidth || tip.bottom > innerHeight) errors.push("a tooltip left the window");
    return $("#tip").textContent;
  };

  const seen = { summary: $("#summary").textContent, painted: all("canvas").map(colours), whole: $("#range").textContent, change: $("#change").textContent };
  seen.width = [innerWidth, document.documentElement.scrollWidth, all("#rows th")[1].getBoundingClientRect().right];
  seen.firstColumn = [texts("#rows th")[1], texts("#rows td")[1]];
  seen.lanes = after(() => press("All", $("#zoom")), $("#timeline")).filter(({ x }) => x < 10).map(({ text }) => text);
  seen.memory = [0.15, 0.99].map((across) => hover($("#memory"), across, 0.98));
  seen.magnified = after(() => $("#growth").click(), $("#memory")).map(({ text }) => text);
  seen.arenas = all("#arenas section").map((section) => ({
    listed: all("tbody tr", section).map((row) => [row.cells[0].firstChild.textContent, row.cells[1].textContent]),
    labels: ["All", "Zoom in"].map((title) => after(() => press(title, section), section.querySelector("canvas")).map(({ text }) => text)),
    tip: hover(section.querySelector("canvas"), 0.5, 0.8),
  }));

  seen.wheelScrolls = wheel(false) && $("#range").textContent === seen.whole;
  const before = hover($("#timeline"), 0.3, 0.9);
  wheel(true);
  seen.tips = [before, $("#tip").textContent];
  seen.zoomed = $("#range").textContent;
  for (let moves = 0; moves < 20; moves++) press("Later", $("#zoom"));
  for (let zooms = 0; zooms < 14; zooms++) press("Zoom in", $("#zoom"));
  const close = ticks(after(() => press("Later", $("#zoom")), $("#timeline")));
  seen.ticks = close.map(({ text }) => text);
  seen.ticksOverlap = close.some(({ x }, at) => at > 0 && x < close[at - 1].right);

  press("Name");
  seen.byName = names();
  Object.assign($("#filter"), { value: "layer" }).oninput();
  seen.filtered = names();
  // As a browser's Back does it, with no event from the control.
  $("#filter").value = "no such name";
  dispatchEvent(new Event("pageshow"));
  await new Promise((done) => setTimeout(done));
  Object.assign(seen, { restored: [names().length, $("#shown").textContent], title: document.title, images: document.images.length, errors });
  document.body.append(`SEEN${[...new TextEncoder().encode(JSON.stringify(seen))]}SEEN`);
});
