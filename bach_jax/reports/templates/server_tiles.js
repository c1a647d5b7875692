// The full-resolution pixels that `bach-jax view` serves.

const MAX_UPSAMPLING = 1.2;  // device pixels per tile pixel, for embedded and served tiles alike

// Leaflet selects the nearest level in CSS pixels, which is up to 2.8 times too coarse on a 2× screen.
// A level is a zoom of the map, so 0 is full resolution. Those below `options.minLevel` are not requested.
const ServerTileLayer = L.TileLayer.extend({
  _clampZoom() {
    return Math.min(0, Math.ceil(this._map.getZoom() + Math.log2(devicePixelRatio / MAX_UPSAMPLING)));
  },
  _isValidTile(coordinates) {
    return coordinates.z >= this.options.minLevel && L.TileLayer.prototype._isValidTile.call(this, coordinates);
  },
});

// Returns why the server does not deliver `url`, or "" if it does. An <img> does not expose the response.
async function findServerError(url) {
  try {
    const response = await fetch(url);
    return response.ok ? "" : await response.text();
  } catch {
    return "bach-jax view has stopped. Run it again, and open the new address that it prints.";
  }
}

// `url` is the directory of a slide's tiles.
async function loadServerTiles(url) {
  const infoUrl = `${url}/slide.json`;
  let isDiagnosing = false;

  async function reportError() {
    if (isDiagnosing) return;
    isDiagnosing = true;
    const reason = await findServerError(infoUrl) || "Some tiles did not load. Zoom in, or reload the page.";
    viewer.setStatus(`Only the embedded tiles are displayed. ${reason}`);
    isDiagnosing = false;
  }

  const response = await fetch(infoUrl).catch(() => null);
  if (!response?.ok) return reportError();
  viewer.setStatus("Full resolution, from the original file.");
  viewer.addTiles(url, await response.json()).on("tileerror", reportError);
}
