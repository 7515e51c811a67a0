// Draws the profile in #data. Names are users' text: they only ever go to textContent and fillText.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const LANE = 18, GUTTER = 70, MAX_ROWS = 500, MAX_DEPTH = 8, LISTED_VALUES = 20, TICK_PIXELS = 100;
// A box lower than this is pointed at from as far away, and shares its tooltip with a few others.
const THIN = 2, SHARED_TIPS = 4;

const size = (bytes) => (bytes >= 2 ** 20 ? `${(bytes / 2 ** 20).toFixed(2)} MB` : bytes >= 1024 ? `${(bytes / 1024).toFixed(2)} KB` : `${Math.round(bytes)} B`);
const most = (items, value, least = 0) => items.reduce((max, item) => Math.max(max, value(item)), least);
const clamp = (value, least, greatest) => Math.max(Math.min(value, greatest), least);

// With enough digits to tell apart two times that differ by `step`.
function time(us, step = Infinity) {
  const [scale, unit, digits] = us >= 1e6 ? [1e6, "s", 3] : us >= 1e3 ? [1e3, "ms", 3] : [1, "us", 1];
  return `${(us / scale).toFixed(Math.max(digits, Math.ceil(Math.log10(scale / step))))} ${unit}`;
}

function element(tag, text, parent) {
  const made = parent.appendChild(document.createElement(tag));
  made.textContent = text;
  return made;
}

function colour(name) {
  let hash = 0;
  for (const c of name.replace(/\d/g, "")) hash = (hash * 31 + c.codePointAt(0)) % 360;
  return `hsl(${hash} 55% 72%)`;
}

// The tooltip describes whatever is under the pointer, so it is worked out again after each drawing.
let pointer = null;
function drawTip() {
  const tip = $("#tip"), corner = pointer?.target.getBoundingClientRect();
  const text = pointer?.target.describe?.(pointer.clientX - corner.left, pointer.clientY - corner.top);
  Object.assign(tip, { hidden: !text, textContent: text ?? "" });
  if (!text) return;
  const { clientWidth, clientHeight } = document.documentElement, below = pointer.clientY + 14;
  tip.style.left = `${clamp(pointer.clientX + 12, 0, clientWidth - tip.offsetWidth)}px`;
  tip.style.top = `${Math.max(below + tip.offsetHeight > clientHeight ? pointer.clientY - tip.offsetHeight - 6 : below, 0)}px`;
}
const point = (event) => [(pointer = event), drawTip()];
addEventListener("mousemove", point);
addEventListener("scroll", () => point(null));

// The width that is left for a chart, which is never nothing, even in a hidden frame.
const chartWidth = (canvas) => Math.max(canvas.clientWidth - GUTTER, 1);

// `name` and then `ending`, with as much of the name as fits in `pixels`.
function shortened(context, name, ending, pixels) {
  const fits = (text) => context.measureText(text).width <= pixels, letters = [...name.slice(0, pixels)];
  if (fits(name + ending)) return name + ending;
  const cut = (count) => `${letters.slice(0, count).join("")}…${ending}`;
  let [fitting, tooMany] = [0, letters.length];
  while (tooMany - fitting > 1) {
    const count = (fitting + tooMany) >> 1;
    [fitting, tooMany] = fits(cut(count)) ? [count, tooMany] : [fitting, count];
  }
  return fitting > 0 ? cut(fitting) : ending && fits(ending) ? ending.trim() : "";
}

function describe(boxes, x, y) {
  const reach = (box) => (box.h < THIN ? THIN : 0);
  const near = boxes.filter((box) => x >= box.x - 1 && x <= box.x + box.w + 1 && y >= box.y - reach(box) && y <= box.y + box.h + reach(box));
  const thin = near.filter(reach).sort((a, b) => Math.abs(a.y - y) - Math.abs(b.y - y));
  if (thin.length === 0) return near.at(-1)?.tip();
  const others = thin.length > SHARED_TIPS ? [`and ${thin.length - SHARED_TIPS} more`] : [];
  return [...thin.slice(0, SHARED_TIPS).map((box) => box.tip()), ...others].join("\n\n");
}

// Clears a canvas at the screen's resolution. Boxes that are drawn on it get tooltips.
function pen(canvas, height) {
  canvas.style.height = `${height + 2}px`;
  const width = canvas.clientWidth, context = canvas.getContext("2d"), boxes = [];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  canvas.describe = (x, y) => describe(boxes, x, y);
  const label = (text, x, y, style = getComputedStyle(canvas).color) => {
    context.fillStyle = style;
    context.fillText(text, x, y);
  };
  const box = (x, y, w, h, name, tip, ending = "") => {
    boxes.push({ x, y, w, h, tip });
    context.fillStyle = colour(name);
    context.fillRect(x, y, Math.max(w - 0.5, 1), Math.max(h - 1, 1));
    if (w > 24 && h > 11) label(shortened(context, name, ending, w - 6), x + 3, y + h / 2 + 3.5, "#111");
  };
  return { context, width: chartWidth(canvas), label, box };
}

// A range of the horizontal axis from 0 to `total`, which `draw` shows on `canvases`. Buttons go into `bar`.
function zoomable(total, canvases, bar, draw) {
  const view = { start: 0, length: total };
  const show = (start, length) => {
    view.length = clamp(length, 1, total);
    view.start = clamp(start, 0, total - view.length);
    draw(view);
    drawTip();
  };
  const zoom = (factor, around) => {
    const length = clamp(view.length * factor, 1, total);
    show(view.start + around * (view.length - length), length);
  };
  const move = (share) => show(view.start + share * view.length, view.length);
  const actions = { "Zoom in": () => zoom(0.5, 0.5), "Zoom out": () => zoom(2, 0.5), Earlier: () => move(-0.5), Later: () => move(0.5), All: () => show(0, total) };
  for (const [title, action] of Object.entries(actions)) element("button", title, bar).onclick = action;
  bar.append(" or drag, and scroll with Ctrl held");
  for (const canvas of canvases) {
    const share = (pixels) => pixels / chartWidth(canvas);
    canvas.onwheel = (event) => {
      // A plain wheel scrolls the page. A touchpad's pinch comes with Ctrl.
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      zoom(1.002 ** event.deltaY, share(event.offsetX - GUTTER));
    };
    canvas.onpointermove = (event) => event.buttons && move(-share(event.movementX));
    canvas.ondblclick = actions.All;
  }
  addEventListener("resize", () => move(0));
  // A canvas keeps the colours that it was drawn in.
  darkScheme.addEventListener("change", () => move(0));
  move(0);
  return () => move(0);
}

// The table. GPU time comes first, so that a narrow window shows it beside the name.
const first = data.titles.indexOf("GPU total");
const columns = [first, ...[...data.titles.keys()].filter((at) => at !== first)];
const order = { column: 0, sign: -1 };
function drawTable() {
  const wanted = $("#filter").value.trim().toLowerCase(), kind = $("#kind").value;
  const matches = (name, ops) => `${name}\n${kind === "op" ? ops : ""}`.toLowerCase().includes(wanted);
  const rows = data.rows.filter(([own, name, , ops]) => own === kind && matches(name, ops));
  const byName = new Intl.Collator(undefined, { numeric: true }).compare, at = columns[order.column];
  rows.sort((a, b) => order.sign * (order.column < 0 ? byName(a[1], b[1]) : a[2][at][1] - b[2][at][1]));
  $("#rows tbody").replaceChildren();
  for (const [, name, cells, ops] of rows.slice(0, MAX_ROWS)) {
    const row = element("tr", "", $("#rows tbody")), title = Object.assign(element("td", name, row), { title: ops });
    if (kind === "op" && name.includes(" more")) element("small", ops, title);
    for (const at of columns) element("td", cells[at][0], row);
  }
  const none = wanted ? "No row matches the filter" : "The profile has no such rows";
  $("#shown").textContent = rows.length > MAX_ROWS ? `The first ${MAX_ROWS} of ${rows.length} rows` : rows.length ? "" : none;
  document.querySelectorAll("#rows th").forEach((th, at) => (th.ariaSort = at - 1 !== order.column ? "none" : order.sign < 0 ? "descending" : "ascending"));
}
function showFirstRows() {
  drawTable();
  $("#rows").scrollTop = 0;
}
["Name", ...columns.map((at) => data.titles[at])].forEach((title, at) => {
  element("button", title, element("th", "", $("#rows thead tr"))).onclick = () => {
    Object.assign(order, { sign: order.column === at - 1 ? -order.sign : at === 0 ? 1 : -1, column: at - 1 });
    showFirstRows();
  };
});
if (data.spans.length === 0) $("#kind").value = "op";
$("#kind").onchange = $("#filter").oninput = showFirstRows;
drawTable();

// The timeline has a lane for each depth of each thread's spans, and of the spans that kernels are charged to.
const byTitle = new Map(), depths = [];
function lane(rank, title) {
  return byTitle.get(rank) ?? byTitle.set(rank, { rank, title, events: [] }).get(rank);
}
// The calls of a span are numbered, since the GPU does the work of one while the CPU is in a later one.
const calls = new Map(), numbers = data.spans.map(([name]) => calls.set(name, (calls.get(name) ?? 0) + 1).get(name));
const call = (span) => (span >= 0 && calls.get(data.spans[span][0]) > 1 ? ` #${numbers[span]}` : "");
for (const [span, [name, start, length, thread, parent]] of data.spans.entries()) {
  const depth = depths[depths.push(parent < 0 ? 0 : depths[parent] + 1) - 1];
  if (depth < MAX_DEPTH) lane(thread * MAX_DEPTH + depth, depth ? "" : `CPU ${thread}`).events.push({ name, start, end: start + length, span });
}
const GPU_RANK = 1e9;
for (const [name, start, length, span, ops] of data.kernels) {
  lane(GPU_RANK + MAX_DEPTH, "kernels").events.push({ name, start, end: start + length, ops, owner: span });
  for (let at = span; at >= 0; at = data.spans[at][4]) {
    if (depths[at] >= MAX_DEPTH) continue;
    const { events } = lane(GPU_RANK + depths[at], depths[at] ? "" : "GPU");
    if (events.at(-1)?.span === at) events.at(-1).end = start + length;
    else events.push({ name: data.spans[at][0], start, end: start + length, span: at });
  }
}
const lanes = [...byTitle.values()].sort((a, b) => a.rank - b.rank);
lanes.forEach(({ events }) => events.sort((a, b) => a.start - b.start));
const total = Math.max(1, most(lanes, ({ events }) => most(events, (event) => event.end)), most(data.memory, (sample) => sample[0]));

function drawTimeline(view) {
  const { width, label, box } = pen($("#timeline"), lanes.length * LANE + 22);
  const x = (us) => GUTTER + ((us - view.start) / view.length) * width;
  const ticks = Math.max(Math.floor(width / TICK_PIXELS), 1), step = view.length / ticks;
  for (let tick = 0; tick < ticks; tick++) label(`|${time(view.start + tick * step, step)}`, x(view.start + tick * step), 12);
  lanes.forEach(({ title, events }, row) => {
    const y = 18 + row * LANE;
    label(title, 4, y + 12);
    // At most one box ends in each pixel, so the cost of drawing does not grow with the events.
    let drawn = GUTTER;
    for (const { name, start, end, ops, span, owner } of events) {
      const [left, right] = [Math.max(x(start), GUTTER), Math.min(x(end), GUTTER + width)];
      if (left > GUTTER + width) break;
      if (right < drawn) continue;
      const lines = () => [name + call(span), ops, owner >= 0 && `in ${data.spans[owner][0]}${call(owner)}`, `${time(end - start)}, from ${time(start, step)}`];
      box(left, y, Math.max(right - left, 1), LANE, name, () => lines().filter(Boolean).join("\n"), call(span));
      drawn = Math.floor(right) + 1;
    }
  });
  $("#range").textContent = `${time(view.length)} shown`;
  drawMemory(view, x, step);
}

// A sample is a time, and the active, pooled and peak bytes, and those of tensors.
function drawMemory(view, x, step) {
  const height = 120, { context, width, label } = pen($("#memory"), height), byPixel = [];
  for (let pixel = GUTTER, at = 0; pixel < GUTTER + width; pixel++) {
    let shown = data.memory[at];
    for (; at + 1 < data.memory.length && x(data.memory[at + 1][0]) <= pixel + 1; at++) {
      if (x(data.memory[at + 1][0]) < pixel || data.memory[at + 1][1] > shown[1]) shown = data.memory[at + 1];
    }
    byPixel.push(shown ?? [0, 0, 0, 0]);
  }
  // Magnified, the axis spans only what the active memory does, so that a small leak fills it.
  const magnified = $("#growth").checked;
  const bottom = magnified ? -most(byPixel, ([, active]) => -active, -Infinity) : 0;
  const top = most(byPixel, ([, active, pooled, peak]) => (magnified ? active : Math.max(active + pooled, peak)), bottom + 1);
  const y = (bytes) => height - 4 - ((bytes - bottom) / (top - bottom)) * (height - 12);
  for (const bytes of [bottom, (bottom + top) / 2, top]) label(size(bytes), 4, y(bytes) + 3);
  byPixel.forEach(([, active, pooled, peak], pixel) => {
    const bars = [["#d9a441", y(active + pooled), height], ["#c4453b", y(peak) - 1, y(peak)], ["#3b82c4", y(active), height]];
    for (const [style, from, to] of magnified ? bars.slice(2) : bars) {
      context.fillStyle = style;
      context.fillRect(GUTTER + pixel, from, 1, to - from);
    }
  });
  $("#memory").describe = (pixel) => {
    const [since, active, pooled, peak] = byPixel[Math.floor(pixel) - GUTTER] ?? [];
    return since === undefined ? "" : `active ${size(active)} (${active} bytes)\npooled ${size(pooled)}\npeak ${size(peak)}\nsince ${time(since, step)}`;
  };
  // Active memory has an arena in it during each run, so its change depends on where the view happens to start.
  const [before, after] = [view.start, view.start + view.length].map((us) => data.memory.findLast(([at]) => at <= us)?.[4] ?? 0);
  $("#change").textContent = `Memory in tensors went from ${size(before)} to ${size(after)}: ${after < before ? "−" : "+"}${size(Math.abs(after - before))}`;
}
const redraw = ($("#growth").onchange = zoomable(total, [$("#timeline"), $("#memory")], $("#zoom"), drawTimeline));

// An arena, with offsets upward and kernels to the right, and a list of its largest blocks.
for (const [name, bytes, intermediates, slots] of data.arenas) {
  const section = element("section", "", $("#arenas"));
  element("small", ` · ${size(bytes)} for ${size(intermediates)} of intermediates; offset against kernel`, element("h2", `Arena of ${name}`, section));
  // Values that take over one another's memory are one block, which goes by their variables if they have any.
  const byPlace = new Map();
  for (const [title, detail, offset, length, first, last, isVariable] of slots) {
    const place = [offset, first, last].join();
    const block = byPlace.get(place) ?? byPlace.set(place, { offset, first, last, length: 0, variables: new Set(), ops: new Set(), details: [] }).get(place);
    block[isVariable ? "variables" : "ops"].add(title);
    block.length = Math.max(block.length, length);
    block.details.push(detail);
  }
  const blocks = [...byPlace.values()].sort((a, b) => b.length - a.length);
  for (const block of blocks) block.title = [...(block.variables.size ? block.variables : block.ops)].join(", ");

  const bar = element("p", "", section), canvas = element("canvas", "", section), height = clamp(4 * blocks.length, 150, 400);
  zoomable(most(blocks, (block) => block.last) + 1, [canvas], bar, (view) => {
    const { width, label, box } = pen(canvas, height + LANE);
    const x = (kernel) => GUTTER + clamp((kernel - view.start) / view.length, 0, 1) * width, scale = height / bytes;
    label(size(bytes), 4, 12);
    label("0", 4, height - 4);
    const every = Math.ceil((view.length * TICK_PIXELS) / width);
    for (let kernel = Math.ceil(view.start); kernel < view.start + view.length; kernel += every) label(`|kernel ${kernel}`, x(kernel), height + 13);
    for (const { title, details, offset, length, first, last } of blocks.filter(({ first, last }) => x(last + 1) > x(first))) {
      const tip = () => [title, ...details.slice(0, 6), `${size(length)} at offset ${offset}, kernels ${first} to ${last}`].join("\n");
      box(x(first), height - (offset + length) * scale, x(last + 1) - x(first), length * scale, title, tip);
    }
  });

  const table = element("table", "", Object.assign(element("div", "", section), { className: "rows" }));
  const header = table.createTHead().insertRow(), body = table.createTBody();
  const heading = blocks.length > LISTED_VALUES ? `The ${LISTED_VALUES} largest of ${blocks.length} values` : "Value";
  for (const title of [heading, "Size", "Offset", "Kernels"]) element("th", title, header);
  for (const { title, details, offset, length, first, last } of blocks.slice(0, LISTED_VALUES)) {
    const row = body.insertRow();
    element("small", details[0], element("td", title, row));
    for (const text of [size(length), offset, `${first} to ${last}`]) element("td", text, row);
  }
}

const busy = data.kernels.reduce((sum, kernel) => sum + kernel[2], 0);
$("#summary").textContent = [
  `${data.spans.length} spans and ${data.kernels.length} timed kernels, which took ${time(busy)} of ${time(total)}`,
  data.untimed && `${data.untimed} kernels have no GPU time, since the device gave no timestamps for them`,
  data.dropped && `${data.dropped} events were dropped`,
].filter(Boolean).join("; ");
// Coming back to the page, a browser may have put values into the controls with no event.
addEventListener("pageshow", () => setTimeout(() => [drawTable(), redraw()]));
