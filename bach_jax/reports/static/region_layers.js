// Displays regions on the Leaflet map, and lets the user draw and reshape them with Leaflet-Geoman.

import "./leaflet-geoman.js";

const UNCLASSIFIED_COLOR = [90, 98, 114];
const GEOMAN_OPTIONS = {snappable: false, tooltips: false, cursorMarker: false, finishOnEnter: true, exitModeOnEscape: true};

// The map's vertical axis points up.
const toLatLngs = ({type, coordinates}) => L.GeoJSON.coordsToLatLngs(coordinates, type === "Polygon" ? 1 : 2, ([x, y]) => L.latLng(-y, x));

function toGeometry(layer) {
  const flip = value => Array.isArray(value[0]) ? value.map(flip) : [value[0], -value[1]];
  const {type, coordinates} = layer.toGeoJSON(false).geometry;
  return {type, coordinates: flip(coordinates)};
}

export class RegionLayers {
  #items = new Map();  // by region ID: {layer, signature}
  #selectedId = null;

  // `handlers` has onCreate(geometry), onReshape(id, geometry), onSelect(id or null) and onModeChange().
  constructor(map, handlers) {
    Object.assign(this, {map, handlers});
    L.PM.reInitLayer(map);
    map.pm.setGlobalOptions(GEOMAN_OPTIONS);
    map.on("pm:create", ({layer}) => handlers.onCreate(toGeometry(layer.remove())));
    map.on("pm:globaldrawmodetoggled", ({enabled}) => {
      enabled ? map.doubleClickZoom.disable() : setTimeout(() => this.activeShape || map.doubleClickZoom.enable(), 500);
      handlers.onModeChange();
    });
    // The click that completes a shape also reaches the map, and must not deselect the new region.
    map.on("preclick", () => this.wasDrawing = Boolean(this.activeShape));
    map.on("click", () => this.wasDrawing || handlers.onSelect(null));
  }

  // "Polygon" or "Rectangle" while the user is drawing.
  get activeShape() {
    return this.map.pm.Draw.getActiveShape();
  }

  // Leaflet reports any two quick taps as a double click, so that ends only a mouse's polygon.
  toggleDrawing(shape, isTouch) {
    if (this.activeShape === shape) return this.map.pm.disableDraw();
    this.map.pm.enableDraw(shape, {finishOn: isTouch || shape !== "Polygon" ? null : "dblclick"});
    this.map.getContainer().focus({preventScroll: true});
    this.map.getContainer().scrollIntoView({block: "nearest"});
  }

  showAnnotations(geometries) {
    const style = {color: "#1f2430", weight: 1.5, dashArray: "5 4", fill: false, interactive: false, pmIgnore: true};
    L.polygon(geometries.map(toLatLngs), style).addTo(this.map).bringToBack();
  }

  getBounds(id) {
    return this.#items.get(id).layer.getBounds();
  }

  // Unchanged regions keep their layers, so that polling does not interrupt dragging a vertex.
  render(regions, colors, selectedId) {
    const getSignature = id => JSON.stringify([regions.get(id), colors.get(regions.get(id)?.label)]);
    for (const [id, {layer, signature}] of this.#items) {
      if (signature === getSignature(id)) continue;
      layer.remove();
      this.#items.delete(id);
    }
    const addedIds = [...regions.keys()].filter(id => !this.#items.has(id));
    for (const id of addedIds) {
      const region = regions.get(id), layer = this.#createLayer(id, region, colors.get(region.label));
      this.#items.set(id, {layer, signature: getSignature(id)});
    }
    if (addedIds.length) this.#raiseSmallerLayers();
    if (selectedId !== this.#selectedId) this.#items.get(this.#selectedId)?.layer.pm.disable();
    const selected = this.#items.get(this.#selectedId = selectedId)?.layer;
    if (selected && !selected.pm.enabled()) selected.pm.enable({snappable: false, removeLayerBelowMinVertexCount: false, limitMarkersToCount: 200});
  }

  #createLayer(id, {label, geometry}, color = UNCLASSIFIED_COLOR) {
    const style = {color: `rgb(${color})`, weight: 3, fillOpacity: 0, dashArray: label ? null : "6 6", className: "region-outline"};
    const layer = L.polygon(toLatLngs(geometry), style).addTo(this.map);
    // Leaflet would parse a string as HTML.
    layer.bindTooltip(createElement("span", {}, label || "No class"), {permanent: true, direction: "top", className: "region-label"});
    layer.openTooltip([layer.getBounds().getNorth(), layer.getBounds().getCenter().lng]);
    layer.on("pm:edit", () => this.handlers.onReshape(id, toGeometry(layer)));
    return layer.on("click", event => {
      L.DomEvent.stopPropagation(event);
      this.handlers.onSelect(id);
    });
  }

  // A region inside another can then be selected.
  #raiseSmallerLayers() {
    const getSize = layer => this.map.distance(layer.getBounds().getNorthWest(), layer.getBounds().getSouthEast());
    const layers = [...this.#items.values()].map(item => item.layer);
    for (const layer of layers.sort((a, b) => getSize(b) - getSize(a))) layer.bringToFront();
  }
}
