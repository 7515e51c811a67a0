// Shows the profile's `PAGE` in a frame, whose size and colour scheme this can change, and leaves what it saw in its own page.
const frame = document.body.appendChild(document.createElement("iframe")), seen = { errors: [] };
let written = [];
// A change of scheme is told only as frames are drawn, which takes real time. An open document keeps the page loading until then.
const unfinished = document.body.appendChild(document.createElement("iframe")).contentDocument.open();
// The frame calls this before its own script.
function watch(inner) {
  const context = inner.CanvasRenderingContext2D.prototype, fillText = context.fillText;
  context.fillText = function (text, x, y) {
    if (written.push({ text, x, y, style: this.fillStyle, canvas: this.canvas.id }) > 1e4) throw new Error("it never stops drawing");
    fillText.call(this, text, x, y);
  };
  inner.addEventListener("error", (event) => seen.errors.push(event.message));
}
frame.style.cssText = "display: none; width: 560px; height: 600px; color-scheme: light";
frame.srcdoc = PAGE.replace("<h1>", "<script>parent.watch(window)<\/script><h1>");

frame.onload = async () => {
  const inner = frame.contentWindow, all = (selector) => [...inner.document.querySelectorAll(selector)], $ = (selector) => all(selector)[0];
  const press = (title) => all("button").find((button) => button.textContent === title).click();
  // What the timeline writes by itself once the frame has changed.
  const afterChange = async (style) => {
    written = [];
    Object.assign(frame.style, style);
    for (let waits = 0; waits < 500 && written.length === 0; waits++) await new Promise((done) => setTimeout(done, 20));
    const labels = written.filter(({ canvas }) => canvas === "timeline");
    // It may have been drawn more than once.
    return labels.slice(labels.findLastIndex(({ text }) => text === "CPU 0"));
  };
  const hover = (canvas, x, y) => {
    const { left, top } = canvas.getBoundingClientRect();
    canvas.dispatchEvent(new inner.MouseEvent("mousemove", { clientX: left + x, clientY: top + y, bubbles: true }));
    return $("#tip").textContent;
  };
  try {
    const [light, dark] = [await afterChange({ display: "block" }), await afterChange({ colorScheme: "dark" })];
    seen.ink = [light, dark].map((labels) => labels.find(({ text }) => text === "GPU")?.style);
    const lane = (title) => light.filter(({ x, y }) => x > 10 && Math.abs(y - light.find(({ text }) => text === title).y) < 5);
    [seen.cpu, seen.gpu] = ["CPU 0", "GPU"].map((title) => lane(title).map(({ text }) => text));
    seen.kernelTip = hover($("#timeline"), lane("GPU")[0].x + 5, light.find(({ text }) => text === "kernels").y);
    ["Zoom in", "Later"].forEach(press);
    seen.changeAtTheEnd = $("#change").textContent;

    const arena = $("#arenas canvas"), tips = new Set();
    for (let x = 75; x < arena.clientWidth; x += 20) for (let y = 0; y < arena.clientHeight; y++) tips.add(hover(arena, x, y).split("\n")[0]);
    seen.arenaTips = [...tips];

    Object.assign($("#kind"), { value: "label" }).onchange();
    $("#rows").scrollTop = 100;
    seen.scroll = [$("#rows").scrollTop, (press("Name"), $("#rows").scrollTop)];
    Object.assign($("#filter"), { value: " row 29 " }).oninput();
    seen.trimmed = all("#rows td:first-child").map((cell) => cell.textContent);
  } catch (error) {
    seen.errors.push(String(error));
  }
  document.body.append(`SEEN${[...new TextEncoder().encode(JSON.stringify(seen))]}SEEN`);
  unfinished.close();
};
