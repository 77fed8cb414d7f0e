
const all = (selector) => [...document.querySelectorAll(selector)];
const panels = all("section[data-node]");
const linesOf = (panel) => panel.dataset.lines.split(" ");
const nodeOf = (panel) => document.getElementById(panel.dataset.node);
const sourceLine = (number) => document.querySelector(`#source [data-line="${number}"]`);

// All the chosen nodes are marked, and the first one's panel and kernel are shown.
function choose(chosen) {
  const [first] = chosen;
  for (const each of all(".chosen")) each.classList.remove("chosen");
  for (const each of all("section")) each.hidden = each !== first && each.dataset.group !== first.dataset.kernel;
  const marked = [...linesOf(first).map(sourceLine), ...chosen.map(nodeOf)];
  for (const each of marked) each.classList.add("chosen");
  for (const each of [marked[0], nodeOf(first)]) each.scrollIntoView({ block: "nearest" });
  document.getElementById("details").scrollTop = 0;
}

function offer(element, chosen) {
  element.setAttribute("tabindex", "0");
  element.addEventListener("click", () => choose(chosen));
  element.addEventListener("keydown", (event) => event.key === "Enter" && choose(chosen));
}

const byLine = new Map();
for (const panel of panels) {
  offer(nodeOf(panel), [panel]);
  for (const number of linesOf(panel)) byLine.set(number, [...(byLine.get(number) ?? []), panel]);
}
for (const [number, chosen] of byLine) {
  sourceLine(number).classList.add("drawn");
  offer(sourceLine(number), chosen);
}
for (const cluster of all(".cluster")) offer(cluster, panels.filter((panel) => panel.dataset.kernel === cluster.id));

// Graphviz's tooltips would show its own names for the nodes.
for (const title of all("svg title")) title.remove();

// A wide graph is scrolled rather than shrunk past reading.
const svg = document.querySelector("svg");
const pane = svg.parentElement;
svg.style.minWidth = `${0.8 * svg.viewBox.baseVal.width}px`;
pane.scrollLeft = (pane.scrollWidth - pane.clientWidth) / 2;
for (const button of all("[data-zoom]")) {
  button.addEventListener("click", () => {
    svg.style.width = `${svg.getBoundingClientRect().width * button.dataset.zoom}px`;
    Object.assign(svg.style, { minWidth: "0", maxWidth: "none" });
  });
}
