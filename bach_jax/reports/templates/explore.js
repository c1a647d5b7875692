// The controls of the explorer: the legend, the panel of selected items, and the slide viewer.

const PAGE_SIZE = 24, MAX_LEGEND_ENTRIES = 100, MISSING_COLOR = "#c5cad4";
const PALETTE = [
  ...[0, 2, 1, 4, 5, 3, 6].map(i => config.colors[i]),
  "#7b1fa2", "#b5d000", "#7f1d1d", "#00e0d0", "#ff2ad4", "#6b6b00", "#14148c", "#ffe119", "#a89cf0", "#ff9e8f", "#00d23c", "#ff0030",
];
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const formatNumber = value => value.toLocaleString("en", {maximumSignificantDigits: 4});
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const describeItem = ({slide, row}) => config.names[slide] + (row === undefined ? "" : `, tile ${row}`);
const toItems = ({slides, rows, points, similarity}) => slides.map((slide, i) => ({slide, row: rows?.[i], position: points?.[i], similarity: similarity?.[i]}));

let level, column = {values: [], colors: []}, panel = {items: []};
const maps = {}, failedSlides = new Set();
const scatter = new Scatter(getElement("map"), {getColor, onClick: showItem, onSelect: items => { setLasso(false); select(items); }});

function showMessage(text) {
  Object.assign(getElement("message"), {textContent: text, hidden: !text});
}

class RequestError extends Error {}

async function request(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new RequestError("The server has stopped. Run bach-jax explore again, and open the address that it prints.");
  });
  if (!response.ok) throw new RequestError(await response.text());
  return response;
}
const fetchJson = async url => (await request(url)).json();
addEventListener("unhandledrejection", event => {
  showMessage(event.reason.message);
  if (event.reason instanceof RequestError) event.preventDefault();
});

// An <img> does not expose the server's message, so it is requested again, once for each slide.
function explainImageError(item) {
  if (!failedSlides.has(item.slide)) request(getThumbnailUrl(item));
  failedSlides.add(item.slide);
}

async function pollMap(name) {
  let data = {};
  while (!data.points) data = await fetchJson(`maps/${name}`);
  return {items: toItems(data), method: data.method};
}
const loadMap = name => maps[name] ??= pollMap(name);

async function showMap(nextLevel) {
  level = nextLevel;
  for (const name of ["slides", "tiles"]) getElement(`show-${name}`).ariaPressed = name === level;
  scatter.setItems([]);
  select([]);
  getElement("caption").textContent = "";
  getElement("loading").textContent = `Computing the map of ${level}…`;
  const {items, method} = await loadMap(level);
  loadMap("tiles");  // the server computes it while the user looks at the slides
  if (level !== nextLevel) return;
  const total = config.tileCounts.reduce((sum, count) => sum + count);
  const sample = items.length < total ? `${items.length.toLocaleString("en")} of ${formatCount(total, "tile")}, sampled evenly across slides` : `all ${formatCount(total, "tile")}`;
  const subject = level === "tiles" ? sample : `the mean features of ${formatCount(items.length, "slide")}`;
  getElement("caption").textContent = `${method} of ${subject}, with seed ${config.seed}. Long distances mean little.`;
  getElement("loading").textContent = "";
  scatter.setItems(items);
  drawLegend();
}

function getColor({slide}) {
  return column.colors[slide] ?? MISSING_COLOR;
}

function interpolateViridis(fraction) {
  const position = Math.max(0, Math.min(1, fraction)) * 4, index = Math.min(3, Math.floor(position));
  return `rgb(${VIRIDIS[index].map((value, i) => Math.round(value + (VIRIDIS[index + 1][i] - value) * (position - index)))})`;
}

async function selectColumn(index) {
  getElement("column").selectedIndex = index;
  const {values, categories} = await fetchJson(`columns/${index}`), present = values.filter(value => value !== null);
  if (getElement("column").selectedIndex !== index) return;
  column = {values, categories};
  if (categories) {
    // With many categories, the most frequent come first and get the most distinct colors.
    const groups = Map.groupBy(present, value => value), order = [...categories.keys()];
    if (order.length > config.colors.length) order.sort((a, b) => groups.get(b).length - groups.get(a).length);
    column.order = new Map(order.map((value, i) => [value, PALETTE[i] ?? `hsl(${i * 137.5 % 360} 70% ${[35, 68, 50][i % 3]}%)`]));
    column.colors = values.map(value => column.order.get(value));
  } else {
    // The scale ignores the extreme 1% at each end, so that an outlier does not flatten it.
    present.sort((a, b) => a - b);
    const margin = Math.floor(present.length / 100), trim = present[margin] < present.at(-1 - margin) ? margin : 0;
    const [low, high] = column.range = [present[trim], present.at(-1 - trim)];
    column.colors = values.map(value => value === null ? null : interpolateViridis((value - low) / (high - low)));
  }
  drawLegend();
  drawGallery();
  scatter.draw();
}

function drawLegend() {
  const groups = Map.groupBy(scatter.items, item => column.values[item.slide]), entries = [];
  function addEntry(value, name, color) {
    const items = groups.get(value) ?? [], swatch = createElement("span", {className: "swatch"});
    const isPressed = items.length > 0 && items.length === scatter.selected.size && items.every(item => scatter.selected.has(item));
    const onclick = () => {
      select(isPressed ? [] : items);
      getElement("legend").children[entries.indexOf(button)].focus();
    };
    const button = createElement("button", {ariaPressed: isPressed, onclick}, swatch, `${name} (${items.length.toLocaleString("en")})`);
    swatch.style.background = color;
    entries.push(button);
  }
  if (column.range) {
    const bar = createElement("span", {className: "color-bar"}), [low, high] = column.range.map(formatNumber);
    bar.style.background = `linear-gradient(to right, ${VIRIDIS.map(rgb => `rgb(${rgb})`)})`;
    entries.push(createElement("span", {}, `≤ ${low}`), bar, createElement("span", {}, `≥ ${high}`));
  }
  for (const [value, color] of [...column.order ?? []].slice(0, MAX_LEGEND_ENTRIES)) addEntry(value, column.categories[value], color);
  if (column.order?.size > MAX_LEGEND_ENTRIES) entries.push(createElement("span", {}, `and ${formatNumber(column.order.size - MAX_LEGEND_ENTRIES)} more`));
  if (groups.has(null)) addEntry(null, "missing", MISSING_COLOR);
  getElement("legend").replaceChildren(...entries);
}

function setLasso(isSelecting) {
  getElement("lasso").ariaPressed = isSelecting;
  scatter.setSelecting(isSelecting);
}

// `subject` is the slide whose tiles, or the tile whose neighbors, are listed in `items`.
function setPanel(title, items, subject, hint = "") {
  const isEmpty = !items.length && !subject, noun = items[0]?.row === undefined ? "slide" : "tile";
  panel = {items, subject, visibleCount: PAGE_SIZE};
  getElement("panel-title").textContent = title;
  getElement("hint").textContent = isEmpty ? "Click a tile for its nearest neighbors, or a slide for its tiles. To select many, use the lasso or click the legend." : hint;
  getElement("actions").hidden = isEmpty;
  getElement("subject").hidden = !subject;
  getElement("scope-label").hidden = subject?.row === undefined;
  getElement("open-subject").hidden = !subject || !hasThumbnail(subject);
  Object.assign(getElement("export"), {textContent: `Export ${formatCount(items.length, noun)}`, hidden: !items.length});
  getElement("panel").scrollTop = 0;
  scatter.marked = subject && scatter.items.find(item => item.slide === subject.slide && (level === "slides" || item.row === subject.row));
  scatter.requestDraw();
  drawGallery();
  return panel;
}

function select(items) {
  const sorted = items.toSorted((a, b) => a.slide - b.slide || a.row - b.row);
  scatter.selected = new Set(items);
  showMessage("");
  setPanel(items.length ? `${formatCount(items.length, level.slice(0, -1))} selected` : "Nothing is selected", sorted);
  drawLegend();
}

function createThumbnails(item) {
  return hasThumbnail(item) ? [createElement("img", {src: getThumbnailUrl(item), alt: "", onerror: () => explainImageError(item)})] : [];
}

async function showItem(item) {
  const {slide, row} = item, tileCount = config.tileCounts[slide], cells = createElement("div", {id: "cells"});
  const current = setPanel(describeItem(item), [], item, "Searching…");
  showMessage("");
  getElement("subject").replaceChildren(...createThumbnails(item), cells);
  getElement("subject").scrollIntoView({block: "nearest"});
  fetchJson(`slides/${slide}/cells`).then(pairs => cells.textContent = pairs.map(pair => pair.join(": ")).join("\n"));
  if (row === undefined) {
    const length = Math.min(PAGE_SIZE, tileCount), tiles = Array.from({length}, (_, i) => ({slide, row: Math.floor(i * tileCount / length)}));
    return setPanel(describeItem(item), tiles, item, `Showing ${length} of ${formatCount(tileCount, "tile")}. Click one for its neighbors.`);
  }
  const neighbors = toItems(await fetchJson(`slides/${slide}/${row}/neighbors/${getElement("scope").value}`));
  const hint = neighbors.length ? "Its nearest tiles, with their cosine similarity:" : "There are no other tiles to search.";
  if (panel === current) setPanel(describeItem(item), neighbors, item, hint);
}

function drawGallery() {
  getElement("more").hidden = panel.items.length <= panel.visibleCount;
  getElement("gallery").replaceChildren(...panel.items.slice(0, panel.visibleCount).map(item => {
    const value = column.values[item.slide] ?? null;
    const details = [item.row === undefined ? "" : `tile ${item.row}`, item.similarity?.toFixed(3)].filter(Boolean).join(" · ");
    const lines = new Set([config.names[item.slide], value === null ? "" : column.categories?.[value] ?? formatNumber(value), details]);
    const button = createElement("button", {title: describeItem(item), onclick: () => showItem(item)}, ...createThumbnails(item));
    button.append(...[...lines].map(line => createElement("span", {}, line)));
    button.style.borderColor = getColor(item);
    const links = hasThumbnail(item) ? [createElement("button", {className: "link", onclick: () => slideViewer.open(item)}, "Open in slide")] : [];
    return createElement("div", {className: "item"}, button, ...links);
  }));
}

async function exportPanel() {
  const button = getElement("export"), [first] = panel.items, collect = getValue => panel.items.map(getValue);
  const body = {
    slides: collect(item => item.slide),
    ...first.row !== undefined && {rows: collect(item => item.row)},
    ...first.position && {map_x: collect(item => item.position[0]), map_y: collect(item => item.position[1])},
    ...first.similarity !== undefined && {similarity: collect(item => item.similarity)},
  };
  showMessage("");
  button.disabled = true;
  try {
    const response = await request("export", {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)});
    const href = URL.createObjectURL(await response.blob());
    createElement("a", {href, download: "selection.zip"}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } finally {
    button.disabled = false;
  }
}

async function showSeparation() {
  const {sentence, scores} = await fetchJson("separation");
  getElement("sentence").textContent = sentence;
  getElement("separation").hidden = getElement("scores-link").hidden = !scores.length;
  getElement("scores").replaceChildren(...scores.map(([name, score, standardError, patientCount]) => {
    const onclick = () => { selectColumn(config.columns.indexOf(name)); scrollTo(0, 0); };
    const interval = [-1.96, 1.96].map(z => Math.min(1, score + z * standardError).toFixed(2)).join(" to ");
    const cells = [createElement("button", {className: "link", onclick}, name), createElement("meter", {value: score}), score.toFixed(2), interval, formatNumber(patientCount)];
    return createElement("tr", {}, ...cells.map(cell => createElement("td", {}, cell)));
  }));
}

// At zoom level 0, one map unit is one pixel of the slide. The map's vertical axis points up.
const slideViewer = {
  async open(item) {
    const geometry = await fetchJson(`slides/${item.slide}/geometry`), {url, size: [width, height], corners, tileSize} = geometry;
    const pyramid = geometry.isSlide && await fetchJson(`${url}/slide.json`), bounds = [[-height, 0], [0, width]];
    const getTileBounds = row => L.latLngBounds([-corners[row][1], corners[row][0]], [-corners[row][1] - tileSize, corners[row][0] + tileSize]);
    getElement("slide-dialog").showModal();
    this.map?.remove();
    const map = this.map = L.map("slide-map", {...MAP_OPTIONS, minZoom: -20, maxZoom: 3}).fitBounds(bounds);
    map.setMinZoom(Math.min(map.getZoom(), 0) - 1).setMaxBounds(L.latLngBounds(bounds).pad(2));
    if (item.row !== undefined) map.fitBounds(getTileBounds(item.row), {maxZoom: 0, padding: [20, 20], animate: false});
    const options = {tileSize: pyramid.tileSize, zoomOffset: pyramid.levels - 1, minZoom: -20, minLevel: 1 - pyramid.levels, bounds};
    map.addLayer(pyramid ? new ServerTileLayer(`${url}/{z}/{x}_{y}.jpg`, options) : L.imageOverlay(`${url}/image.jpg`, bounds));
    const marks = L.layerGroup().addTo(map);
    function markTile(row) {
      const marked = {slide: item.slide, row};
      marks.clearLayers();
      for (const [color, weight] of row === undefined ? [] : [["#000", 6], ["#ff0", 3]]) marks.addLayer(L.rectangle(getTileBounds(row), {color, weight, fill: false, interactive: false}));
      getElement("slide-title").textContent = describeItem(marked);
      getElement("slide-neighbors").disabled = row === undefined;
      getElement("slide-neighbors").onclick = () => { getElement("slide-dialog").close(); showItem(marked); };
    }
    markTile(item.row);
    map.on("click", ({latlng}) => {
      const row = corners.findIndex((_, i) => getTileBounds(i).contains(latlng));
      if (row >= 0) markTile(row);
    });
    getElement("slide-reset").onclick = () => map.fitBounds(bounds, {animate: false});
  },
};

getElement("show-slides").onclick = () => showMap("slides");
getElement("show-tiles").onclick = () => showMap("tiles");
getElement("column").onchange = event => selectColumn(event.target.selectedIndex);
getElement("lasso").onclick = () => setLasso(!scatter.isSelecting);
getElement("reset-view").onclick = () => scatter.resetView();
getElement("scope").onchange = () => showItem(panel.subject);
getElement("open-subject").onclick = () => slideViewer.open(panel.subject);
getElement("export").onclick = exportPanel;
getElement("clear").onclick = () => select([]);
getElement("more").onclick = () => { panel.visibleCount += 2 * PAGE_SIZE; drawGallery(); };
getElement("slide-close").onclick = () => getElement("slide-dialog").close();
getElement("thumbnails").onchange = event => { scatter.showsThumbnails = event.target.checked; scatter.draw(); };
scatter.showsThumbnails = getElement("thumbnails").checked;
selectColumn(config.initialColumn);
// The map of slides is ready sooner, but says little about a few slides.
showMap(config.names.length >= 30 ? "slides" : "tiles");
showSeparation();
