// Draws the profile in #data. Names are users' text: they only ever go to textContent and fillText.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const LANE = 18, GUTTER = 70, MAX_ROWS = 500, MAX_DEPTH = 8;

const time = (us) => (us >= 1e6 ? `${(us / 1e6).toFixed(3)} s` : us >= 1e3 ? `${(us / 1e3).toFixed(3)} ms` : `${us.toFixed(1)} us`);
const size = (bytes) => (bytes >= 2 ** 20 ? `${(bytes / 2 ** 20).toFixed(2)} MB` : `${(bytes / 1024).toFixed(2)} KB`);
const most = (items, value) => items.reduce((max, item) => Math.max(max, value(item)), 0);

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

// Clears a canvas at the screen's resolution. Boxes that are drawn on it get tooltips.
function pen(canvas, height) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth, context = canvas.getContext("2d"), boxes = [];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  canvas.onmousemove = ({ offsetX: x, offsetY: y, clientX, clientY }) => {
    const box = boxes.findLast((box) => x >= box.x && x <= box.x + box.w && y >= box.y && y <= box.y + box.h);
    Object.assign($("#tip"), { hidden: !box, textContent: box?.tip() ?? "" });
    $("#tip").style.cssText = `left: ${Math.min(clientX + 12, innerWidth - $("#tip").offsetWidth - 8)}px; top: ${clientY + 14}px`;
  };
  canvas.onmouseleave = () => ($("#tip").hidden = true);
  const label = (text, x, y, style = "#888") => {
    context.fillStyle = style;
    context.fillText(text, x, y);
  };
  const box = (x, y, w, h, name, tip) => {
    boxes.push({ x, y, w, h, tip });
    context.fillStyle = colour(name);
    context.fillRect(x, y, Math.max(w - 0.5, 1), Math.max(h - 1, 1));
    if (w > 24 && h > 11) label(name.slice(0, (w - 6) / 6.2), x + 3, y + h / 2 + 3.5, "#111");
  };
  return { context, width: width - GUTTER, label, box };
}

// The table.
const order = { column: 3, sign: -1 };
function drawTable() {
  const wanted = $("#filter").value.toLowerCase();
  const rows = data.rows.filter(([kind, name]) => kind === $("#kind").value && name.toLowerCase().includes(wanted));
  const byName = new Intl.Collator(undefined, { numeric: true }).compare, at = order.column - 1;
  rows.sort((a, b) => order.sign * (at < 0 ? byName(a[1], b[1]) : a[2][at][1] - b[2][at][1]));
  $("tbody").replaceChildren();
  for (const [, name, cells] of rows.slice(0, MAX_ROWS)) {
    const row = element("tr", "", $("tbody"));
    element("td", name, row).title = name;
    for (const [text] of cells) element("td", text, row);
  }
  $("#shown").textContent = rows.length > MAX_ROWS ? `the first ${MAX_ROWS} of ${rows.length} rows` : "";
  document.querySelectorAll("th").forEach((th, at) => (th.ariaSort = at !== order.column ? "none" : order.sign < 0 ? "descending" : "ascending"));
}
["Name", ...data.titles].forEach((title, column) => {
  element("th", title, $("thead tr")).onclick = () => {
    Object.assign(order, { sign: order.column === column ? -order.sign : column === 0 ? 1 : -1, column });
    drawTable();
  };
});
if (data.spans.length === 0) $("#kind").value = "op";
$("#kind").onchange = $("#filter").oninput = drawTable;

// The timeline has a lane for each depth of each thread's spans, and of the spans that kernels are charged to.
const byTitle = new Map(), depths = [];
function lane(rank, title) {
  return byTitle.get(rank) ?? byTitle.set(rank, { rank, title, events: [] }).get(rank);
}
for (const [name, start, length, thread, parent] of data.spans) {
  const depth = depths[depths.push(parent < 0 ? 0 : depths[parent] + 1) - 1];
  if (depth < MAX_DEPTH) lane(thread * MAX_DEPTH + depth, depth ? "" : `CPU ${thread}`).events.push({ name, start, end: start + length });
}
const GPU_RANK = 1e9;
for (const [name, start, length, span] of data.kernels) {
  lane(GPU_RANK + MAX_DEPTH, "kernels").events.push({ name, start, end: start + length });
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
const view = { start: 0, length: total };

function drawTimeline() {
  const { width, label, box } = pen($("#timeline"), lanes.length * LANE + 22);
  const x = (us) => GUTTER + ((us - view.start) / view.length) * width;
  for (let tick = 0; tick < 8; tick++) label(time(view.start + (tick * view.length) / 8), GUTTER + (tick * width) / 8, 12);
  lanes.forEach(({ title, events }, row) => {
    const y = 18 + row * LANE;
    label(title, 4, y + 12);
    // At most one box ends in each pixel, so the cost of drawing does not grow with the events.
    let drawn = GUTTER;
    for (const { name, start, end } of events) {
      const [left, right] = [Math.max(x(start), GUTTER), Math.min(x(end), GUTTER + width)];
      if (left > GUTTER + width) break;
      if (right < drawn) continue;
      box(left, y, Math.max(right - left, 1), LANE, name, () => `${name}\n${time(end - start)}, from ${time(start)}`);
      drawn = Math.floor(right) + 1;
    }
  });
  $("#range").textContent = `${time(view.length)} shown`;
  drawMemory(x);
}

function drawMemory(x) {
  const height = 90, { context, width, label } = pen($("#memory"), height);
  const top = Math.max(1, most(data.memory, (sample) => sample[3])), y = (bytes) => height - (bytes / top) * (height - 12);
  label(size(top), 4, 16);
  label("0", 4, height - 4);
  for (let pixel = GUTTER, at = 0; pixel < GUTTER + width; pixel++) {
    let shown = data.memory[at];
    for (; at + 1 < data.memory.length && x(data.memory[at + 1][0]) <= pixel + 1; at++) {
      if (x(data.memory[at + 1][0]) < pixel || data.memory[at + 1][1] > shown[1]) shown = data.memory[at + 1];
    }
    const [, active, pooled, peak] = shown ?? [0, 0, 0, 0];
    for (const [style, from, to] of [["#d9a441", y(active + pooled), height], ["#3b82c4", y(active), height], ["#c4453b", y(peak) - 1, y(peak)]]) {
      context.fillStyle = style;
      context.fillRect(pixel, from, 1, to - from);
    }
  }
}

function show(start, length) {
  view.length = Math.min(Math.max(length, 1), total);
  view.start = Math.min(Math.max(start, 0), total - view.length);
  drawTimeline();
}
for (const canvas of [$("#timeline"), $("#memory")]) {
  const share = (pixels) => pixels / (canvas.clientWidth - GUTTER);
  canvas.onwheel = (event) => {
    event.preventDefault();
    const length = Math.max(view.length * 1.002 ** event.deltaY, 1);
    show(view.start + share(event.offsetX - GUTTER) * (view.length - length), length);
  };
  canvas.onpointermove = (event) => event.buttons && show(view.start - share(event.movementX) * view.length, view.length);
  canvas.ondblclick = () => show(0, total);
}

// Each arena, with offsets upward and kernels to the right.
function drawArenas() {
  $("#arenas").replaceChildren();
  for (const [name, bytes, intermediates, slots] of data.arenas) {
    element("small", ` · ${size(bytes)} for ${size(intermediates)} of intermediates; offset against kernel`, element("h2", `Arena of ${name}`, $("#arenas")));
    const height = 150, { width, label, box } = pen(element("canvas", "", $("#arenas")), height);
    const step = width / (most(slots, (slot) => slot[5]) + 1), scale = height / bytes;
    label(size(bytes), 4, 12);
    label("0", 4, height - 4);
    for (const [variable, detail, offset, length, first, last] of slots) {
      const tip = () => `${variable}: ${detail}\n${size(length)} at offset ${offset}, kernels ${first} to ${last}`;
      box(GUTTER + first * step, height - (offset + length) * scale, (last + 1 - first) * step, length * scale, variable, tip);
    }
  }
}

const busy = data.kernels.reduce((sum, kernel) => sum + kernel[2], 0);
$("#summary").textContent =
  `${data.spans.length} spans and ${data.kernels.length} timed kernels, which took ${time(busy)} of ${time(total)}` +
  (data.dropped ? `; ${data.dropped} events were dropped` : "");
(onresize = () => [drawTimeline, drawArenas].forEach((draw) => draw()))();
drawTable();
