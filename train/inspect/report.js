// @ts-check
// Fills report.html from the data that report.cpp puts in it. Text only ever goes in as text nodes.

/**
 * @typedef {[op: string, scope: string, backward: boolean, result: string, live: number[]]} Op
 * @typedef {[op: string, scope: string, name: string, shape: string, bytes: number]} Saved
 * @typedef {object} Row The keys of `compare --json`, and more. Out of memory, its figures are null.
 * @property {string} name
 * @property {string} attention
 * @property {number} context
 * @property {"ok" | "out_of_memory"} status
 * @property {number} attention_saved_bytes
 * @property {number} saved_bytes
 * @property {number} model_bytes
 * @property {number} peak_bytes
 * @property {number} step_ms
 * @property {?number} planned_peak_bytes
 * @property {?number} loss
 * @property {?number} gradient_difference
 * @property {Op[]} ops
 * @property {Saved[]} saved
 * @typedef {{model: string, data: string, device: string, limit_bytes: number, repeats: number,
 *            findings: string[], roles: string[], rows: Row[]}} Report
 */

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const sum = (/** @type {number[]} */ values) => values.reduce((a, b) => a + b, 0);
const ran = (/** @type {Row} */ row) => row.status === "ok";

/** @type {Report} */
const report = JSON.parse(byId("report").textContent ?? "");
const rowsAt = (/** @type {number} */ context) => report.rows.filter((row) => row.context === context);

/** @type {(tag: string, className: string, ...children: (Node | string)[]) => HTMLElement} */
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** @type {(tag: string, attributes: Record<string, string>, ...children: Node[]) => SVGElement} */
function drawing(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** As the program prints them, which rounds ties to even. @param {number} count */
function bytes(count) {
  if (count < 1024) return `${count} B`;
  const power = Math.floor(Math.log2(count) / 10);
  const tenths = (10 * count) / 1024 ** power;
  const rounded = tenths % 2 === 0.5 ? Math.floor(tenths) : Math.round(tenths);
  return `${(rounded / 10).toFixed(1)} ${"KMGTPE"[power - 1]}iB`;
}

/** @param {Row} row */
const outOfMemory = (row) =>
  `out of memory${row.planned_peak_bytes ? `: it would take ${bytes(row.planned_peak_bytes)}` : ""}`;

/** @type {(left: Node | string, right: Node | string) => HTMLElement} */
const pair = (left, right) => element("div", "pair", element("span", "", left), element("span", "", right));
const small = (/** @type {string} */ text) => element("small", "", text);
const key = (/** @type {number} */ role) => element("span", `key role${role}`, report.roles[role]);

/** What the lessons call a saved tensor. The first pattern that matches "scope:op:name" decides.
 * @type {[RegExp, string][]} */
const savedTitles = [
  [/attention\/softmax:softmax:y$/, "P, attention's probabilities"],
  [/attention:matmul:a$/, "P, after dropout or rounding"],
  [/attention\/softmax:matmul:a, b$|:attention:q, k, v$/, "Q, K and V"],
  [/attention\/softmax:matmul:a$|:attention:q$/, "Q"],
  [/attention\/softmax:matmul:b$|:attention:k$/, "K"],
  [/attention:matmul:b$|:attention:v$/, "V"],
  [/:attention:o$/, "O, attention's output"],
  [/:attention:m$/, "m, each row's largest score"],
  [/:attention:l$/, "l, each row's sum"],
  [/_and_rotate:qkv$/, "Q, K and V, before their norm and RoPE"],
  [/_and_rotate:qk$/, "Q and K, before their norm and RoPE"],
  [/rotate:table$/, "RoPE's sines and cosines"],
  [/_mlp:x$/, "The MLP's input"],
  [/_mlp:z$/, "The MLP's hidden layer, before its activation"],
  [/_mlp:h$/, "The MLP's hidden layer, after its activation"],
  [/_mlp:slopes$/, "The derivative of the MLP's activation"],
  [/_norm:x$/, "A norm's input"],
  [/_norm:moments$/, "A norm's statistics for each token"],
  [/:(low_rank_)?linear(_and_rotate)?:x$/, "A linear layer's input"],
  [/:linear_cross_entropy:dx$/, "The gradient of the head's input"],
  [/:linear_cross_entropy:dweight$/, "The gradient of the head's weights"],
  [/:embedding:ids$/, "Token ids or positions"],
];

/** The same for an op's result, by "scope:op", with " backward" after the op for its derivative.
 * @type {[RegExp, string][]} */
const resultTitles = [
  [/attention\/softmax:matmul$/, "S"],
  [/attention\/softmax:softmax$/, "P"],
  [/attention:(matmul|attention)$/, "O"],
  [/attention:matmul backward$/, "dP"],
  [/attention\/softmax:softmax backward$/, "dS"],
];

/** @type {(titles: [RegExp, string][], ...parts: string[]) => string | undefined} */
const titleFor = (titles, ...parts) => titles.find(([pattern]) => pattern.test(parts.join(":")))?.[1];

/** @type {(row: Row, share: number, ...label: Node[]) => HTMLElement} */
function bar(row, share, ...label) {
  const fill = element("div", `fill ${row.attention === "unfused" ? "unfused" : "fused"}`);
  fill.style.width = `${100 * share}%`;
  return element("div", "bar", ...label, share > 0 ? fill : "");
}

/** @type {(row: Row, note: () => string, content: () => Node[]) => HTMLElement} */
function panel(row, note, content) {
  const heading = element("h3", "", pair(row.name, ran(row) ? small(note()) : ""));
  return element("div", "", heading, ...(ran(row) ? content() : [element("p", "absent", outOfMemory(row))]));
}

/** The vertical axis: up to six lines, a power of two apart. @param {number} top */
function byteTicks(top) {
  const step = 2 ** Math.ceil(Math.log2(top / 5));
  return Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => {
    const tick = element("div", "tick", small(bytes(index * step).replace(".0", "")));
    tick.style.bottom = `${(100 * index * step) / top}%`;
    return tick;
  });
}

/** A column for each op, stacked by role, and the figures of the one that is pointed at.
 * @param {Row} row @param {number} top the bytes at the chart's top edge */
function timeline({ name, ops, peak_bytes }, top) {
  /** @type {(className: string, height: (op: Op) => number) => SVGElement} */
  const area = (className, height) => {
    const steps = ops.map((op) => `V${(1000 * (1 - height(op) / top)).toFixed(1)}h1`);
    return drawing("path", { class: className, d: `M0 1000${steps.join("")}V1000z` });
  };
  const roles = report.roles.map((_, role) => area(`role${role}`, (op) => sum(op[4].slice(0, role + 1))));
  const shade = area("", ([, , backward]) => (backward ? top : 0));
  const view = { viewBox: `0 0 ${ops.length} 1000`, preserveAspectRatio: "none" };
  const [peak, cursor, readout] = ["peak", "cursor", "readout"].map((kind) => element("div", kind));
  const areas = drawing("svg", view, shade, ...roles.reverse());
  const plot = element("div", "plot", areas, ...byteTicks(top), peak, cursor);
  Object.assign(plot, { tabIndex: 0, role: "group", ariaLabel: `Live bytes after each op, ${name}` });
  peak.style.bottom = `${(100 * peak_bytes) / top}%`;
  readout.ariaLive = "polite";

  let at = -1;
  const show = (/** @type {number} */ index) => {
    if (index === at || !(index in ops)) return;
    at = index;
    const [op, scope, backward, result, live] = ops[at];
    cursor.style.left = `${(100 * (at + 0.5)) / ops.length}%`;
    const action = backward ? `${op} backward` : op;
    const title = titleFor(resultTitles, scope, action);
    readout.replaceChildren(
      element("div", "", element("b", "", action), scope && ` in ${scope}`),
      element("div", "", `wrote ${title ? `${title}, ` : ""}${result || "no tensor"}`),
      ...live.map((count, role) => pair(key(role), bytes(count))).reverse(),
      pair(`live after op ${at + 1} of ${ops.length}`, bytes(sum(live))),
    );
  };
  plot.onpointermove = plot.onpointerdown = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    show(Math.floor((ops.length * (clientX - left)) / width));
  };
  plot.onkeydown = (event) => {
    const target = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: ops.length - 1 }[event.key];
    if (target === undefined || event.altKey) return;
    event.preventDefault();
    show(target);
  };
  const totals = ops.map((op) => sum(op[4]));
  show(totals.reduce((most, total, index) => (total > totals[most] ? index : most), 0));
  const passes = element("div", "passes", pair(small("op 1: forward"), small(`backward, to op ${ops.length}`)));
  return [plot, passes, readout];
}

/** Largest first, with the blocks' like tensors as one. @param {Row} row */
function savedGroups(row) {
  /** @type {Map<string, {title: string, place: string, count: number, total: number}>} */
  const groups = new Map();
  for (const [op, scope, name, shape, size] of row.saved) {
    const title = titleFor(savedTitles, scope, op, name) ?? `"${name}", which ${op} saved`;
    const place = shape + (scope && ` in ${scope.replace(/^block\d+/, "block")}`);
    const { count = 0, total = 0 } = groups.get(title + place) ?? {};
    groups.set(title + place, { title, place, count: count + 1, total: total + size });
  }
  return [...groups.values()].sort((a, b) => b.total - a.total);
}

/** @param {number} context */
function showContext(context) {
  const rows = rowsAt(context);
  const top = 1.02 * Math.max(...rows.map((row) => row.peak_bytes));
  const largest = Math.max(...rows.map((row) => savedGroups(row)[0]?.total ?? 0));
  const savedBars = (/** @type {Row} */ row) =>
    savedGroups(row).slice(0, 6).map(({ title, place, count, total }) =>
      bar(row, total / largest, pair(title, bytes(total)), small(count > 1 ? `${count} × ${place}` : place)),
    );
  byId("chosen").textContent = `${context}`;
  byId("timelines").replaceChildren(
    ...rows.map((row) => panel(row, () => `peak ${bytes(row.peak_bytes)}`, () => timeline(row, top))),
  );
  byId("saved").replaceChildren(
    ...rows.map((row) => panel(row, () => `${bytes(row.saved_bytes)} in all`, () => savedBars(row))),
  );
}

const time = (/** @type {Row} */ row) => `${row.step_ms.toFixed(1)} ms`;

/** @param {number} context */
function stepTimes(context) {
  const rows = rowsAt(context);
  const slowest = Math.max(...rows.map((row) => row.step_ms));
  const bars = rows.map((row) =>
    bar(row, row.step_ms / slowest, pair(row.name, ran(row) ? time(row) : "out of memory")),
  );
  return element("div", "", element("h3", "", `Context ${context}`), ...bars);
}

/** @type {Record<string, (row: Row) => string>} */
const columns = {
  peak: (row) => bytes(row.peak_bytes),
  step: time,
  "attention saved": (row) => bytes(row.attention_saved_bytes),
  "all saved": (row) => bytes(row.saved_bytes),
  model: (row) => bytes(row.model_bytes),
  loss: (row) => row.loss?.toFixed(4) ?? "",
  "gradient difference": (row) => row.gradient_difference?.toExponential(1) ?? "baseline",
};

/** @param {Row} row */
function tableRow(row) {
  const cell = (/** @type {string} */ text) => element("td", "", text);
  const figures = ran(row)
    ? Object.values(columns).map((figure) => cell(figure(row)))
    : [Object.assign(cell(outOfMemory(row)), { colSpan: Object.keys(columns).length })];
  return element("tr", "", cell(`${row.context}`), cell(row.name), ...figures);
}

const contexts = [...new Set(report.rows.map((row) => row.context))].sort((a, b) => a - b);
const headings = ["context", "attention", ...Object.keys(columns)].map((name) => element("th", "", name));
byId("model").append(report.model);
byId("data").append(report.data);
byId("device").append(`${report.device}; memory limit ${bytes(report.limit_bytes)}`);
byId("findings").append(...report.findings.map((finding) => element("li", "", finding)));
byId("timing").append(report.repeats > 1 ? `the median of ${report.repeats} steps` : "a single step");
byId("times").append(...contexts.map(stepTimes));
byId("rows").append(element("tr", "", ...headings), ...report.rows.map(tableRow));

// Each line of panels is then one recompute mode.
const attentions = new Set(report.rows.map((row) => row.attention)).size;
if (attentions % 3 === 0) document.body.style.setProperty("--columns", "3");

// Start at the longest of the contexts at which the most rows ran.
const rowsRun = (/** @type {number} */ context) => rowsAt(context).filter(ran).length;
const start = contexts.reduce((best, context) => (rowsRun(context) >= rowsRun(best) ? context : best), 0);
const chooser = /** @type {HTMLSelectElement} */ (byId("context"));
chooser.append(...contexts.map((context) => new Option(`${context}`)));
chooser.value = `${start}`;
chooser.onchange = () => showContext(Number(chooser.value));
showContext(start);
