// Displays one image at a time: {size, origin, mpp, tiles, isSlide, isFeatureFile}.
// Leaflet handles panning, zooming and the server's tiles. The embedded tiles are painted on a
// canvas below the server's, and the heat map on a canvas above them.

const viewer = (() => {
  // At zoom level 0, one map unit is one image pixel. The map's vertical axis points up.
  const toLatLng = ([x, y]) => L.latLng(-y, x);
  const map = L.map("map", {
    crs: L.CRS.Simple, minZoom: -20, maxZoom: 3, zoomSnap: 0, trackResize: false,
    zoomAnimation: false, fadeAnimation: false, attributionControl: false,
  }).setView([0, 0], 0);
  const tileCanvas = createCanvas(150), heatMapCanvas = createCanvas(300), scaleBar = createScaleBar();
  const controls = new LayerControls(), readout = new Readout(map, listValues);
  let image, heatMap, marks = new MapMarks(), overlay, isViewReset;

  function createCanvas(zIndex) {
    const pane = map.createPane(`canvas${zIndex}`);
    pane.style.zIndex = zIndex;
    return pane.appendChild(createElement("canvas"));
  }

  function createScaleBar() {
    const frame = createElement("div", {className: "panel"}, createElement("div", {id: "scale-bar"}));
    Object.assign(L.control({position: "bottomleft"}), {onAdd: () => frame}).addTo(map);
    return frame.firstChild;
  }

  function paintTiles(context, [left, top, right, bottom], scale, pixelRatio) {
    if (image.isFeatureFile) return heatMap?.paint(context, heatMap.tissue, 1, [left, top, right, bottom], scale);
    // Tiles are ordered from coarse to fine. Those finer than the screen resolution are not decoded.
    let coarserFactor = Infinity, currentFactor = Infinity;
    for (const tile of image.tiles) {
      const [x, y, width, height] = tile.box;
      if (tile.downsampleFactor < currentFactor / MAX_UPSAMPLING) [coarserFactor, currentFactor] = [currentFactor, tile.downsampleFactor];
      if (coarserFactor * scale * pixelRatio < MAX_UPSAMPLING) break;
      if (x > right || y > bottom || x + width < left || y + height < top) continue;
      tile.image ??= createElement("img", {src: tile.url, onload: requestDraw});
      if (tile.image.naturalWidth) context.drawImage(tile.image, ...tile.box);
    }
  }

  function paintHeatMap(context, bounds, scale) {
    context.save();
    context.beginPath();
    context.rect(0, 0, ...image.size);
    context.clip();
    // A slide's heat map fades from 2 to 0.5 µm per screen pixel, so that nuclei remain visible.
    // An image opens at about that magnification, so its heat map is always faded.
    const fadeLevel = image.isSlide ? Math.max(0, Math.min(2, Math.log2(2 * scale / image.mpp))) : image.isFeatureFile ? 0 : 0.7;
    if (controls.opacity) heatMap.paint(context, controls.layer, controls.opacity ** (1 + 1.5 * fadeLevel), bounds, scale);
    if (overlay) Object.assign(context, {globalAlpha: 0.55, imageSmoothingEnabled: false}).drawImage(overlay.image, ...overlay.box);
    context.restore();
  }

  function paint(canvas, [width, height], [left, top], scale, pixelRatio, ...painters) {
    Object.assign(canvas, {width: width * pixelRatio, height: height * pixelRatio});
    const context = canvas.getContext("2d");
    context.scale(scale * pixelRatio, scale * pixelRatio);
    context.translate(-left, -top);
    context.imageSmoothingQuality = "medium";
    for (const painter of painters) painter(context, [left, top, left + width / scale, top + height / scale], scale, pixelRatio);
  }

  function draw() {
    const size = map.getSize(), corner = map.containerPointToLatLng([0, 0]), scale = 2 ** map.getZoom();
    if (!image || !size.x) return;
    const paintMarks = context => marks.paint(context, scale);
    for (const [canvas, ...painters] of [[tileCanvas, paintTiles], [heatMapCanvas, paintHeatMap, paintMarks]]) {
      L.DomUtil.setPosition(canvas, map.containerPointToLayerPoint([0, 0]));
      Object.assign(canvas.style, {width: `${size.x}px`, height: `${size.y}px`});
      paint(canvas, [size.x, size.y], [corner.lng, -corner.lat], scale, devicePixelRatio, ...painters);
    }
    drawScaleBar(scale);
    readout.update();
  }

  function requestDraw() {
    cancelAnimationFrame(requestDraw.request);
    requestDraw.request = requestAnimationFrame(draw);
  }

  function drawPrintView() {
    if (!image) return;
    const scale = Math.min(680 / image.size[0], 470 / image.size[1]), size = image.size.map(length => length * scale);
    const paintMarks = context => marks.paintForPrint(context, image.size, scale);
    paint(getElement("print-view").firstChild, size, [0, 0], scale, 2.5, paintTiles, paintHeatMap, paintMarks);
    const width = image.mpp ? `${(image.size[0] * image.mpp / 1000).toPrecision(3)} mm` : `${image.size[0]} px`;
    getElement("print-view").lastChild.textContent = `The image is ${width} wide.`;
  }

  function drawScaleBar(scale) {
    const unitsPerPixel = (image.mpp ?? 1) / scale;
    const power = 10 ** Math.floor(Math.log10(120 * unitsPerPixel));
    const length = power * [5, 2, 1].find(digit => digit * power <= 120 * unitsPerPixel);
    scaleBar.style.width = `${length / unitsPerPixel}px`;
    scaleBar.textContent = !image.mpp ? `${length} px` : length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
  }

  function listValues(latLng) {
    if (!latLng || !heatMap) return [heatMap ? "Point at or tap the tissue to read a window." : ""];
    const [x, y] = [latLng.lng, -latLng.lat];
    return [`Window at x ${Math.round(x + image.origin[0])}, y ${Math.round(y + image.origin[1])}:`, ...heatMap.formatValuesAt(x, y)];
  }

  function redraw() {
    getElement("legend").replaceChildren(...controls.createLegend(), ...marks.createLegend());
    draw();
  }

  // Replaces the heat map and the marks, and keeps the view. `grid` can be undefined.
  function setGrid(grid, targets, decidingIndex) {
    heatMap = grid && new HeatMap(grid);
    marks = new MapMarks(targets, decidingIndex, grid?.cellSize);
    controls.setLayers(heatMap?.layers ?? []);
  }

  // `nextOverlay` is {image, box}, which is painted over the heat map, or null.
  function setOverlay(nextOverlay) {
    overlay = nextOverlay;
    draw();
  }

  function showImage(nextImage) {
    image = nextImage;
    readout.pin(null);
    map.invalidateSize({animate: false});
    setGrid();
    resetView();
  }

  function resetView() {
    map.setMaxBounds(null).options.minZoom = -20;
    map.fitBounds(getImageBounds(), {animate: false});
    map.setMinZoom(Math.min(map.getZoom(), 0) - 1).setMaxBounds(getImageBounds().pad(2));
    isViewReset = true;
    draw();
  }

  // `center` is in image pixels. The default of 0.5 µm per screen pixel is that of a 20× objective.
  function goToLocation(center, screenMpp = 0.5) {
    map.setView(toLatLng(center), Math.log2(image.mpp / screenMpp), {animate: false});
    readout.pin(toLatLng(center));
  }

  function goToTarget(target) {
    marks.selected = target;
    goToLocation(target.center);
    if (target.rings?.length) {
      map.fitBounds(L.latLngBounds(target.rings.flat().map(toLatLng)).pad(0.1), {maxZoom: map.getZoom(), animate: false});
    }
    redraw();
    getElement("viewer").scrollIntoView({block: "nearest"});
    map.getContainer().focus({preventScroll: true});
  }

  // Returns the arguments of goToLocation for the current view, or null if there is nothing to restore.
  function getLocation() {
    const {lng, lat} = readout.pinned ?? map.getCenter();
    return isViewReset && !readout.pinned ? null : [[lng, -lat], image.mpp / 2 ** map.getZoom()];
  }

  // `levels` is the number of Deep Zoom levels. Tiles are requested only beyond the overview's resolution.
  function addTiles(url, {levels, tileSize}) {
    const minLevel = Math.min(0, Math.floor(-Math.log2(image.tiles[0].downsampleFactor)) + 1);
    return new ServerTileLayer(`${url}/{z}/{x}_{y}.jpg`, {
      tileSize, zoomOffset: levels - 1, minZoom: -20, minLevel, bounds: getImageBounds(), updateWhenZooming: false,
    }).addTo(map);
  }

  function handleResize() {
    if (!image || !map.getContainer().clientWidth) return;
    map.invalidateSize({animate: false, pan: isViewReset});  // otherwise, the tissue stays under the pointer
    if (isViewReset) resetView();
  }

  function handleShortcut(event) {
    const id = {h: "heat-map-toggle", a: "reset-view", n: "next", p: "previous"}[event.key?.toLowerCase()];
    const isTyping = event.target.matches("input:not([type=checkbox], [type=radio], [type=range]), select, textarea");
    if (id && !isTyping && !(event.ctrlKey || event.metaKey || event.altKey) && getElement(id)?.offsetParent) getElement(id).click();
  }

  const getImageBounds = () => L.latLngBounds(toLatLng([0, 0]), toLatLng(image.size));
  const setStatus = text => getElement("status").textContent = text;

  map.on("move zoom resize", draw).on("movestart", () => isViewReset = false);
  controls.addEventListener("change", redraw);
  getElement("reset-view").onclick = resetView;
  new ResizeObserver(handleResize).observe(map.getContainer());
  addEventListener("keydown", handleShortcut);
  addEventListener("beforeprint", drawPrintView);
  return {map, controls, showImage, setGrid, setOverlay, goToTarget, goToLocation, getLocation, addTiles, redraw, setStatus};
})();
