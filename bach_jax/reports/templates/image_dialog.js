// Opens the image that the URL fragment names, as in index.html#key, in a dialog over the index.

const dialog = document.querySelector("dialog");
let currentKey;

// Each heat map is a script that calls this function, because a file: page cannot fetch data.
function setHeatMap(key, grid) {
  if (key !== currentKey) return;
  const {hasPixels, windowCount} = previews[key];
  viewer.setGrid(grid);
  if (hasPixels) getElement("prediction").append(createElement("span", {className: "muted"}, ` The heat map shows its ${windowCount} windows.`));
}

// Returns [URL, status message] pairs, in order of preference.
function listImageSources(key, {hasPreview, originalUrl, size}) {
  const baseUrl = config.assetUrl + key, remedy = "For full resolution, run: bach-jax view DIRECTORY";
  const fitsWithin = maxSize => Math.max(...size) <= maxSize;
  return [
    window.isServed && [`${baseUrl}/image.jpg`, "Full resolution, from the original file."],
    hasPreview && [`${baseUrl}.large.jpg`, fitsWithin(config.previewSize) ? "" : `This is a downsampled copy. ${remedy}`],
    originalUrl && !window.isServed && [originalUrl, "This is the current content of the original file."],
    [`${baseUrl}.small.jpg`, fitsWithin(config.thumbnailSize) ? "" : `Only a thumbnail of this image was saved. ${remedy}`],
  ].filter(Boolean);
}

async function loadImage(key, image) {
  let serverError = "";
  for (const [url, status] of listImageSources(key, previews[key])) {
    const element = createElement("img", {src: url});
    const isLoaded = await element.decode().then(() => true, () => false);
    if (!isLoaded && url.endsWith("/image.jpg")) serverError = await findServerError(url);
    if (key !== currentKey) return;
    if (!isLoaded) continue;
    image.tiles.push({image: element, box: [0, 0, ...image.size], downsampleFactor: 1});
    viewer.setStatus(serverError ? `This is the saved copy. ${serverError}` : status);
    return viewer.redraw();
  }
  viewer.setStatus(serverError || "The saved copies are missing. Copy the whole output directory, including the hidden .pages.");
}

// Previous and Next follow the table's current order and filter.
function updateNavigation(row) {
  const visibleRows = [...getElement("results").querySelectorAll("tbody tr:not([hidden])")], index = visibleRows.indexOf(row);
  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    const link = visibleRows[index + step]?.querySelector("a");
    getElement(id).disabled = !link;
    getElement(id).onclick = () => link.hash ? location.replace(link.href) : location.assign(viewer.controls.addChoicesToUrl(link.href));
  }
}

function openDialog() {
  const key = currentKey = location.hash.slice(1);
  if (!Object.hasOwn(previews, key)) return dialog.close();
  const {size, origin = [0, 0], mpp, hasPixels, windowCount, topClasses = []} = previews[key];
  const row = getElement("results").querySelector(`a[href="#${key}"]`).closest("tr");
  const [name, ...cells] = [...row.cells].map(cell => cell.textContent.trim()), summary = getElement("prediction");
  getElement("name").textContent = name;
  if (config.hasClasses) summary.replaceChildren("The prediction is ", createElement("b", {}, cells[0]), `, with probability ${cells[1]}. `);
  else summary.replaceChildren(...columnNames.flatMap((title, i) => [`${title}: `, createElement("b", {}, cells[i]), ". "]));
  const otherClasses = topClasses.map(([label, percentage]) => [config.classes[label], percentage]).filter(([className]) => className !== cells[0]);
  if (otherClasses.length) summary.append(`Other classes: ${otherClasses.map(item => `${item.join(" ")}%`).join(", ")}. `);
  for (const {textContent: flag} of row.querySelectorAll("mark")) summary.append(createElement("b", {}, `Review flag: ${flag}. `), `${flagDescriptions[flag]} `);
  updateNavigation(row);
  if (!dialog.open) dialog.showModal();

  getElement("viewer").hidden = !size;
  if (!size) return summary.append(" This file has no coordinates, so it has no heat map.");
  const image = {isFeatureFile: !hasPixels, size, origin, mpp, tiles: []};
  viewer.showImage(image);
  viewer.setStatus(hasPixels ? "" : "A feature file has no pixels, so its tiles are drawn in gray.");
  if (hasPixels) loadImage(key, image);
  if (windowCount) document.head.append(createElement("script", {src: `${config.assetUrl}${key}.js`}));
  else summary.append(createElement("span", {className: "muted"}, " It was scored as one window, so it has no heat map."));
}

getElement("close").onclick = () => dialog.close();
dialog.onclose = () => { if (!dialog.open && Object.hasOwn(previews, location.hash.slice(1))) location.replace("#all"); };
window.onhashchange = openDialog;
openDialog();
