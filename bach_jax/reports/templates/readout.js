// The line of values below the map, and the marker on the location that they describe. That location is
// the mouse pointer's, else the pinned one (of the last click, tap or jump) while it is in view.

class Readout {
  #map;
  #listValues;
  #pointer;
  #pinned;
  #marker = createElement("div", {id: "readout-marker"});

  // `listValues(latLng)` returns the texts to display. It gets null if there is no location.
  constructor(map, listValues) {
    [this.#map, this.#listValues] = [map, listValues];
    const container = map.getContainer();
    container.append(this.#marker);
    for (const type of ["pointermove", "pointerdown", "pointerleave"]) {
      container.addEventListener(type, event => {
        const isOnImage = type !== "pointerleave" && event.pointerType !== "touch" && !event.target.closest(".leaflet-control");
        this.#pointer = isOnImage ? map.mouseEventToContainerPoint(event) : null;
        this.update();
      });
    }
    map.on("click", event => this.pin(event.latlng));
  }

  get pinned() {
    return this.#pinned && this.#map.getBounds().contains(this.#pinned) ? this.#pinned : null;
  }

  pin(latLng) {
    [this.#pinned, this.#pointer] = [latLng, null];
    this.update();
  }

  update() {
    const latLng = this.#pointer ? this.#map.containerPointToLatLng(this.#pointer) : this.pinned;
    getElement("readout").replaceChildren(...this.#listValues(latLng).map(text => createElement("span", {}, text)));
    this.#marker.hidden = !latLng;
    if (!latLng) return;
    const {x, y} = this.#map.latLngToContainerPoint(latLng);
    Object.assign(this.#marker.style, {left: `${x}px`, top: `${y}px`});
  }
}
