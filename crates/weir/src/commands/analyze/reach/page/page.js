"use strict";
// Text from the input reaches the page through text nodes and fillText only, never as markup.
/** @type {(id: string) => any} */
const byId = (id) => document.getElementById(id);
const [data, flat] = JSON.parse(byId("data").textContent);
const ends = data.ends;
const links = [];
for (let at = 0; at < flat.length; at += 5) {
  // `own` are its ports beyond those that its target shares with nearly every workload.
  const [from, to, ports, allowedBy, own] = flat.slice(at, at + 5);
  links.push({ from, to, ports: data.ports[ports], allowedBy, own: data.ports[own - 1] });
}

// Past these sizes a graph is a tangle, and a matrix has to be one of namespaces.
const GRAPH_ENDS = 24, GRAPH_LINES = 40, MATRIX_ENDS = 64, LISTED = 200;
const OUTSIDE = "outside addresses", POSSIBLE = "pods not in the input";

/** @returns {any} */
function make(tag, attributes, ...children) {
  const drawn = ["svg", "g", "path", "rect", "text"].includes(tag);
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const homeOf = (end) => ends[end].namespace ?? (ends[end].possible ? POSSIBLE : OUTSIDE);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const shorten = (text, most) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const titles = ends.map((end) => end && (end.namespace ? `${end.namespace}/` : "") + end.names.join(", "));
// Addresses come last, and ns-2 before ns-10.
const byName = new Intl.Collator("en", { numeric: true }).compare;
const sorted = (some) => [...new Set(some)].sort((a, b) => Number(!ends[a].namespace) - Number(!ends[b].namespace) || byName(titles[a], titles[b]));
const describe = (link) => `${shorten(titles[link.from], 80)} → ${shorten(titles[link.to], 80)}\n${link.ports.text}`;

function tip(event, text) {
  const box = byId("tip");
  box.hidden = !text;
  if (!text) return;
  box.textContent = text;
  box.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 8))}px`;
  box.style.top = `${Math.min(event.clientY + 16, innerHeight - box.offsetHeight - 8)}px`;
}

function actsOn(element, hint, action) {
  element.setAttribute("tabindex", 0);
  element.setAttribute("role", "button");
  element.setAttribute("aria-label", hint);
  element.onclick = action;
  element.onkeydown = (event) => event.key === "Enter" && action();
  element.onmousemove = (event) => tip(event, hint);
  element.onmouseleave = (event) => tip(event, "");
  return element;
}

const linksOf = new WeakMap();

function highlight(chosen) {
  byId("view").classList.toggle("choosing", chosen.length > 0);
  for (const drawn of document.querySelectorAll(".link")) drawn.classList.toggle("chosen", linksOf.get(drawn).some((link) => chosen.includes(link)));
}

function card(rule) {
  const words = ["for", rule.direction === "egress" ? "to" : "from", "on"];
  const terms = words.flatMap((word, at) => [make("dt", {}, word), make("dd", {}, rule.terms[at])]);
  return make("div", { class: "rule" }, make("p", {}, rule.title), make("code", { class: "faint" }, rule.location), make("dl", {}, ...terms));
}

function explain(link) {
  highlight([link]);
  const [cited, ownNode] = data.allowedBy[link.allowedBy];
  const parts = [];
  for (const [heading, text] of [["From", titles[link.from]], ["To", titles[link.to]], ["Ports", link.ports.text]]) {
    parts.push(make("h2", {}, heading), make("p", {}, text));
  }
  for (const [direction, subject] of [["egress", link.from], ["ingress", link.to]]) {
    if (!ends[subject].namespace) continue;
    const rules = cited.map((at) => data.rules[at]).filter((rule) => rule.direction === direction);
    parts.push(make("h2", {}, direction === "egress" ? "Egress of the source" : "Ingress of the target"));
    parts.push(...rules.map(card));
    if (ownNode && direction === "ingress") {
      parts.push(make("p", {}, "The source uses the network of the target's node, which no policy shuts out."));
    } else if (!rules.length) {
      parts.push(make("p", {}, "Open by default: no policy isolates it or denies these ports."));
    }
  }
  byId("detail").replaceChildren(...parts);
}

function offer(some) {
  if (some.length === 1) return explain(some[0]);
  highlight(some);
  const buttons = some.slice(0, LISTED).map((link) => {
    const [pair, ports] = describe(link).split("\n");
    const button = make("button", {}, pair, make("p", { class: "faint" }, ports));
    button.onclick = () => explain(link);
    return button;
  });
  const rest = some.length > LISTED ? ["Use the filter to see the rest."] : [];
  byId("detail").replaceChildren(make("h2", {}, count(some.length, "connection")), ...buttons, ...rest);
}

const isLine = (link) => link.own && ends[link.from].namespace && link.from !== link.to;
const brief = (end) => (ends[end].short ?? ends[end].names).join(", ");

function groups(some, keyOf) {
  const all = new Map();
  for (const item of some) all.set(keyOf(item), [...(all.get(keyOf(item)) ?? []), item]);
  return [...all.values()];
}

// The arrows into one target: those that lines from workloads join, and those that name their sources.
function arrowsInto(target, shown) {
  const into = shown.filter((link) => link.to === target);
  const lines = groups(into.filter(isLine), (link) => link.own).map((some) => ({ links: some, ports: some[0].own }));
  const [ports, but] = data.shared[target] ?? [];
  const sharing = into.filter((link) => but && ends[link.from].namespace && link.from !== target && !but.includes(link.from));
  const all = ends[target].names.length > 1 ? "every other workload" : "every workload";
  const everyone = but?.length ? `${all} but ${but.map(brief).join(", ")}` : all;
  const named = sharing.length ? [{ links: sharing, ports: data.ports[ports], words: everyone }] : [];
  for (const link of into.filter((link) => link.own && !isLine(link))) {
    const words = link.from !== target ? brief(link.from) : ends[target].names.length > 1 ? "each other" : "its own replicas";
    named.push({ links: [link], ports: link.own, words });
  }
  // Sources with the same ports share an arrow, and have a row each.
  return { lines, named: groups(named, (arrow) => arrow.ports) };
}

// Targets stand in the middle. Lines from particular workloads come from the left, and arrows from
// every workload or from outside come straight from the right, where they cross nothing.
function graph(shown) {
  const BOX = 224, ROW = 18, GAP = 12, TOP = 30, PORTS = 150, WORDS = 290;
  const lines = shown.filter(isLine);
  const ranked = (side, some) => sorted(some).sort((a, b) => (data.ranks[side][a] ?? ends.length) - (data.ranks[side][b] ?? ends.length));
  const sources = ranked(0, lines.map((link) => link.from));
  const middle = sources.length ? BOX + 130 + PORTS : 1, right = middle + BOX;
  const picture = make("svg", {});
  const label = (x, y, text, most, attributes = {}) => make("text", { x, y: y + 4, ...attributes }, shorten(text, most));
  const rowsOf = (end) => {
    const names = ends[end].short ?? ends[end].names[0].match(/\S.{0,27}(?= |$)|\S{1,28}/g);
    return names.length > 4 ? [...names.slice(0, 3), ends[end].short ? `and ${names.length - 3} more` : "…"] : names;
  };
  const heightOf = (end) => (rowsOf(end).length + 1) * ROW + 8;
  const box = (end, x, y, height, side) => {
    const top = y + (height - heightOf(end)) / 2 + 13;
    // A name that no cut could keep distinct is squeezed.
    const name = (text, at) => label(x + 10, top + (at + 1) * ROW - 1, text, 253, text.length > 29 ? { textLength: BOX - 20, lengthAdjust: "spacingAndGlyphs" } : {});
    const drawn = make("g", { class: ends[end].namespace ? "node" : "node outside" },
      make("rect", { x, y, width: BOX - 1, height, rx: 6 }), label(x + 10, top, ends[end].shortNamespace ?? homeOf(end), 32, { class: "faint" }), ...rowsOf(end).map(name));
    picture.append(actsOn(drawn, shorten(titles[end], 400), () => offer(shown.filter((link) => link[side] === end))));
  };
  const stroke = (some, ports, d, ...parts) => {
    const drawn = make("g", { class: `link ${ports.wide ? "wide" : "narrow"}` }, make("path", { d }), make("path", { d, class: "grip" }), ...parts);
    linksOf.set(drawn, some);
    picture.append(actsOn(drawn, some.length === 1 ? describe(some[0]) : `${count(some.length, "connection")}\n${ports.text}`, () => offer(some)));
  };
  const head = (x, y, way) => make("path", { d: `M${x - 7 * way} ${y - 3.5}l${7 * way} 3.5l${-7 * way} 3.5z`, class: "head" });
  const portsAt = (x, y, ports) => label(x, y - 8, ports.text, 22, { class: "ports", "text-anchor": "middle" });

  let bottom = TOP;
  const joints = new Map();
  for (const target of ranked(1, shown.map((link) => link.to))) {
    const { lines, named } = arrowsInto(target, shown);
    const rows = named.flat().length;
    const height = Math.max(heightOf(target), lines.length * (ROW + 4) + 12, rows * ROW + named.length * 4 + 12);
    box(target, middle, bottom, height, "to");
    lines.forEach((arrow, at) => {
      const y = bottom + ((at + 0.5) * height) / lines.length + 4;
      stroke(arrow.links, arrow.ports, `M${middle - PORTS} ${y}h${PORTS - 6}`, head(middle, y, 1), portsAt(middle - PORTS / 2, y, arrow.ports));
      for (const link of arrow.links) joints.set(link, y);
    });
    let y = bottom + (height - rows * ROW - named.length * 4) / 2 + ROW / 2 + 5;
    for (const arrows of named) {
      const [trunk, { ports }] = [y, arrows[0]];
      stroke(arrows.flatMap((arrow) => arrow.links), ports, `M${right + PORTS} ${y}H${right + 6}`, head(right, y, -1), portsAt(right + PORTS / 2, y, ports));
      for (const arrow of arrows) {
        stroke(arrow.links, ports, `M${right + PORTS} ${trunk}V${y}h10`, label(right + PORTS + 15, y, arrow.words, 42, { class: "words" }));
        y += ROW;
      }
      y += 4;
    }
    bottom += height + GAP;
  }

  // A source stands level with its targets, as far as those above it leave room.
  let free = TOP;
  for (const source of sources) {
    const own = lines.filter((link) => link.from === source).sort((a, b) => joints.get(a) - joints.get(b));
    const height = heightOf(source), level = own.reduce((sum, link) => sum + joints.get(link), 0) / own.length;
    const top = Math.max(free, level - height / 2 - Math.max(0, sources.length - 1 - sources.indexOf(source)) * 14);
    box(source, 1, top, height, "from");
    own.forEach((link, at) => {
      const [from, to, x] = [top + ((at + 1) * height) / (own.length + 1), joints.get(link), middle - PORTS];
      stroke([link], link.own, `M${BOX} ${from}C${(BOX + x) / 2} ${from} ${(BOX + x) / 2} ${to} ${x} ${to}`);
    });
    free = top + height + GAP;
  }
  const hasNamed = lines.length < shown.length || shown.some((link) => data.shared[link.to]);
  if (sources.length) picture.append(label(1, TOP - 12, "FROM", 9, { class: "faint" }));
  picture.append(label(middle, TOP - 12, "TO", 9, { class: "faint" }));
  if (hasNamed) picture.append(label(right + PORTS + 15, TOP - 12, "FROM", 9, { class: "faint" }));
  const width = right + (hasNamed ? PORTS + WORDS : 1);
  picture.setAttribute("viewBox", `0 0 ${width} ${Math.max(bottom, free)}`);
  picture.style.maxWidth = `${width}px`;
  return picture;
}

// A namespace with policies and no pod, as a platform's repository has them.
function bare({ name, policies }) {
  const directions = policies.flatMap((policy) => policy.rules);
  const arrows = directions.flatMap(([direction, some]) =>
    some.map(({ terms: [subject, peer, ports] }) => (direction === "egress" ? [subject, ports, peer] : [peer, ports, subject])));
  const row = ([from, ports, to]) => make("p", {}, shorten(from, 60), make("span", { class: "arrow" }, shorten(ports, 30)), shorten(to, 60));
  const covered = [...new Set(directions.map(([direction]) => direction))].join(" and ");
  const rest = arrows.length > 4 ? `and ${arrows.length - 4} more` : `${arrows.length ? "Policies" : "Policies with no rule"} cover ${covered}.`;
  const button = make("button", { class: "bare" }, name, ...arrows.slice(0, 4).map(row), make("p", { class: "faint" }, rest));
  const describePolicy = ({ title, location, rules }) => [
    make("h2", {}, title),
    make("code", { class: "faint" }, location),
    ...rules.flatMap(([direction, some]) => (some.length ? some.map(card) : [make("p", {}, `It allows no ${direction}.`)])),
  ];
  button.onclick = () => {
    highlight([]);
    byId("detail").replaceChildren(...policies.flatMap(describePolicy));
  };
  return button;
}

// A row for each source and a column for each target. `keyOf` puts ends together.
function matrix(shown, keyOf, nameOf, choose) {
  const [rows, columns] = ["from", "to"].map((side) => [...new Set(sorted(shown.map((link) => link[side])).map(keyOf))]);
  const [rowOf, columnOf] = [rows, columns].map((keys) => new Map(keys.map((key, at) => [key, at])));
  const cells = new Map();
  for (const link of shown) {
    const at = rowOf.get(keyOf(link.from)) * columns.length + columnOf.get(keyOf(link.to));
    if (!cells.has(at)) cells.set(at, []);
    cells.get(at).push(link);
  }
  const label = (key) => shorten(nameOf(key), 54);
  const [left, top] = [rows, columns].map((keys) => 16 + 6.5 * keys.reduce((most, key) => Math.max(most, label(key).length), 6));
  const fitting = Math.floor((byId("view").clientWidth - left - 2) / columns.length);
  // Browsers draw no canvas that is much larger than this.
  const size = Math.max(1, Math.min(Math.max(12, Math.min(26, fitting)), Math.floor(7000 / Math.max(rows.length, columns.length))));
  const [width, height] = [left + columns.length * size, top + rows.length * size];
  const scale = width * height < 4e6 ? devicePixelRatio : 1;
  const canvas = make("canvas", { width: width * scale, height: height * scale, style: `width: ${width}px` });
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(document.body);
  const [panel, ink, faint, narrow, wide] = ["panel", "ink", "faint", "narrow", "wide"].map((name) => style.getPropertyValue(`--${name}`));
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  pen.fillStyle = panel;
  for (let at = 0; at < rows.length; at += 2) pen.fillRect(0, top + at * size, width, size);
  pen.fillStyle = faint;
  pen.fillText("TO →", 2, top - 24);
  pen.fillText("FROM ↓", 2, top - 10);
  pen.fillStyle = ink;
  const every = Math.ceil(11 / size);
  pen.save();
  pen.rotate(-Math.PI / 2);
  columns.forEach((key, at) => at % every || pen.fillText(label(key), 6 - top, left + (at + 0.5) * size));
  pen.restore();
  pen.textAlign = "right";
  rows.forEach((key, at) => at % every || pen.fillText(label(key), left - 6, top + (at + 0.5) * size));
  const fullest = [...cells.values()].reduce((most, some) => Math.max(most, some.length), 1);
  const gap = size > 5 ? 1 : 0;
  for (const [at, some] of cells) {
    pen.fillStyle = some.some((link) => link.ports.wide) ? wide : narrow;
    pen.globalAlpha = 0.35 + (0.65 * Math.log1p(some.length)) / Math.log1p(fullest);
    pen.fillRect(left + (at % columns.length) * size + gap, top + Math.floor(at / columns.length) * size + gap, size - 2 * gap, size - 2 * gap);
  }
  const under = (event) => {
    const [row, column] = [Math.floor((event.offsetY - top) / size), Math.floor((event.offsetX - left) / size)];
    return row >= 0 && column >= 0 && column < columns.length ? cells.get(row * columns.length + column) : undefined;
  };
  const pair = (link) => [link.from, link.to].map((end) => shorten(nameOf(keyOf(end)), 80)).join(" → ");
  canvas.onmousemove = (event) => {
    const some = under(event);
    tip(event, some && (some.length === 1 ? describe(some[0]) : `${pair(some[0])}\n${count(some.length, "connection")}`));
  };
  canvas.onmouseleave = (event) => tip(event, "");
  canvas.onclick = (event) => under(event) && choose(under(event), pair(under(event)[0]));
  return canvas;
}

// `within` is the cell of the namespaces' matrix that was opened.
function show(within, name) {
  const wanted = byId("search").value.trim().toLowerCase();
  const matches = ends.map((end, at) => end?.names.some((name) => `${homeOf(at)}/${name}`.toLowerCase().includes(wanted)));
  const shown = (within ?? links).filter((link) => matches[link.from] || matches[link.to]);
  const most = Math.max(...["from", "to"].map((side) => new Set(shown.map((link) => link[side])).size));
  const empty = data.bare.filter(({ name }) => !within && name.toLowerCase().includes(wanted));
  let hint = "Click a connection to see the rules behind it.", picture;
  if (!shown.length) {
    [hint, picture] = ["", make("p", {}, wanted ? "No connection matches the filter." : inside.length ? "Nothing can connect." : "The input has no workload.")];
  } else if (most <= GRAPH_ENDS && shown.filter(isLine).length <= GRAPH_LINES) {
    picture = graph(shown);
  } else if (most <= MATRIX_ENDS || within) {
    picture = matrix(shown, (end) => end, (end) => (ends[end].short ? `${ends[end].shortNamespace}/${brief(end)}` : titles[end]), offer);
  } else {
    hint = "Each cell is a pair of namespaces, and a stronger colour is more connections. Click one to open it.";
    picture = matrix(shown, homeOf, (home) => home, show);
  }
  byId("view").replaceChildren(picture);
  byId("bare").replaceChildren(...(empty.length ? [make("h2", {}, "Namespaces with policies and no workload"), ...empty.slice(0, LISTED).map(bare)] : []));
  if (empty.length > LISTED) byId("bare").append("Use the filter to see the rest.");
  byId("where").textContent = name ?? "";
  byId("back").hidden = !within;
  byId("tip").hidden = true;
  byId("detail").replaceChildren(make("h2", {}, "Details"), make("p", { class: "faint" }, hint));
  highlight([]);
}

const inside = ends.filter((end) => end?.namespace);
byId("summary").textContent = [
  count(inside.reduce((sum, end) => sum + end.names.length, 0), "workload"),
  count(new Set(inside.map((end) => end.namespace)).size, "namespace"),
].join(" in ");
if (data.exposed.length) {
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell || "none")));
  const table = make("table", {}, row("th", ["Service", "Through", "To sources", "Backends"]));
  data.exposed.forEach((cells) => table.append(row("td", cells)));
  byId("exposed").append(make("h2", {}, "Exposed through Services"), table);
}
byId("search").oninput = byId("back").onclick = () => show();
show();
