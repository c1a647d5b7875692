// A scatter plot with thumbnails and a lasso. Leaflet handles panning and zooming.
// An item is a slide or a tile: {slide, row, position}. A slide has no `row`.

const MAP_OPTIONS = {crs: L.CRS.Simple, zoomSnap: 0, zoomAnimation: false, fadeAnimation: false, attributionControl: false};
const hasThumbnail = ({slide, row}) => config.hasImage[slide] && (row === undefined || config.hasCoords[slide]);
const getThumbnailUrl = ({slide, row}) => `slides/${slide}/${row ?? "overview"}.jpg`;

class Scatter {
  static THUMBNAIL_SIZE = 40;
  static SPACING = 60;  // between thumbnails, so that the dots remain visible
  static MAX_PENDING = 3;  // thumbnail requests; the browser's other connections stay free for clicks
  items = [];
  selected = new Set();
  #thumbnails = [];
  #pendingCount = 0;

  constructor(container, {getColor, onClick, onSelect}) {
    Object.assign(this, {container, getColor, canvas: container.querySelector("canvas")});
    this.map = L.map(container, {...MAP_OPTIONS, minZoom: 5, maxZoom: 18, boxZoom: false, doubleClickZoom: false, maxBounds: [[-3, -3], [3, 3]]});
    this.resetView();
    this.map.on("move zoom resize", () => this.requestDraw());
    this.map.on("click", ({containerPoint}) => {
      const item = !this.isLassoGesture && this.findItem(containerPoint);
      if (item) onClick(item);
    });
    this.map.on("mousemove", ({containerPoint}) => {
      const item = this.findItem(containerPoint);
      container.title = item ? config.names[item.slide] : "";
      container.style.cursor = item && !this.isSelecting ? "pointer" : "";
    });
    container.addEventListener("pointerdown", event => {
      // The end of a lasso also fires a click. A second finger cancels the lasso, and zooms.
      [this.isLassoGesture, this.lasso] = [this.isSelecting || event.shiftKey, null];
      if (!this.isLassoGesture || !event.isPrimary || event.target.closest(".leaflet-control")) return;
      this.lasso = [this.map.mouseEventToContainerPoint(event)];
      container.setPointerCapture(event.pointerId);
    });
    container.addEventListener("pointermove", event => {
      if (!this.lasso || !event.isPrimary) return;
      this.lasso.push(this.map.mouseEventToContainerPoint(event));
      this.requestDraw();
    });
    container.onpointerup = container.onpointercancel = event => {
      if (!this.lasso) return;
      const path = this.#createLassoPath(), context = new OffscreenCanvas(1, 1).getContext("2d");
      if (event.type === "pointerup" && this.lasso.length > 2) onSelect(this.items.filter(item => context.isPointInPath(path, item.x, item.y)));
      this.lasso = null;
      this.requestDraw();
    };
  }

  setSelecting(isSelecting) {
    this.isSelecting = isSelecting;
    this.container.classList.toggle("selecting", isSelecting);
    this.map.dragging[isSelecting ? "disable" : "enable"]();
  }

  setItems(items) {
    // The order is shuffled, so that no category is drawn over the others or gets all the thumbnails.
    this.items = items.map((item, i) => [Math.sin(i + 1) * 1e4 % 1, item]).sort(([a], [b]) => a - b).map(([, item]) => item);
    this.resetView();
    this.draw();
  }

  resetView() {
    const bounds = this.items.length > 1 ? this.items.map(({position: [x, y]}) => [y, x]) : [[-1, -1], [1, 1]];
    this.map.fitBounds(bounds, {animate: false, padding: [30, 30], maxZoom: 11});
  }

  findItem({x, y}) {
    const isUnder = item => Math.max(Math.abs(item.x - x), Math.abs(item.y - y)) <= Scatter.THUMBNAIL_SIZE / 2;
    const getDistance = item => Math.hypot(item.x - x, item.y - y);
    const nearest = this.items.reduce((best, item) => getDistance(item) < getDistance(best) ? item : best, {x: Infinity, y: 0});
    return this.#thumbnails.find(isUnder) ?? (getDistance(nearest) <= 20 && nearest);
  }

  requestDraw() {
    this.frame ||= requestAnimationFrame(() => { this.frame = 0; this.draw(); });
  }

  draw() {
    const {x: width, y: height} = this.map.getSize(), context = this.canvas.getContext("2d");
    const corner = this.map.containerPointToLatLng([0, 0]), scale = 2 ** this.map.getZoom();
    Object.assign(this.canvas, {width: width * devicePixelRatio, height: height * devicePixelRatio});
    Object.assign(this.canvas.style, {width: `${width}px`, height: `${height}px`});
    context.scale(devicePixelRatio, devicePixelRatio);
    for (const item of this.items) [item.x, item.y] = [(item.position[0] - corner.lng) * scale, (corner.lat - item.position[1]) * scale];
    const isVisible = ({x, y}) => x > -20 && y > -20 && x < width + 20 && y < height + 20;
    const visible = this.items.filter(isVisible), radius = Math.max(2, Math.min(6, Math.sqrt(width * height / visible.length) / 5));
    const isActive = item => !this.selected.size || this.selected.has(item);
    for (const isDimmed of [true, false]) {
      context.globalAlpha = isDimmed ? 0.12 : 0.85;
      for (const item of visible.filter(item => isActive(item) !== isDimmed)) {
        context.fillStyle = this.getColor(item);
        context.beginPath();
        context.arc(item.x, item.y, radius, 0, 7);
        context.fill();
      }
    }
    context.globalAlpha = 1;
    const candidates = this.showsThumbnails ? this.items.filter(item => isActive(item) && hasThumbnail(item)) : [];
    this.#thumbnails = this.#spaceOut(candidates, scale).filter(item => isVisible(item) && this.#loadThumbnail(item));
    for (const item of this.#thumbnails) {
      const {image, x, y} = item, factor = Scatter.THUMBNAIL_SIZE / Math.max(image.naturalWidth, image.naturalHeight);
      const [w, h] = [image.naturalWidth * factor, image.naturalHeight * factor];
      context.fillStyle = this.getColor(item);
      context.fillRect(x - w / 2 - 3, y - h / 2 - 3, w + 6, h + 6);
      context.drawImage(image, x - w / 2, y - h / 2, w, h);
    }
    Object.assign(context, {strokeStyle: "#000", lineWidth: 2});
    if (this.items.includes(this.marked)) {
      const size = this.#thumbnails.includes(this.marked) ? Scatter.THUMBNAIL_SIZE + 10 : 16;
      context.strokeRect(this.marked.x - size / 2, this.marked.y - size / 2, size, size);
    }
    if (this.lasso) context.stroke(this.#createLassoPath());
  }

  // Picks items that are SPACING apart. Panning does not change them, nor does a small zoom.
  #spaceOut(items, scale) {
    const spacing = Scatter.SPACING / 2 ** (Math.floor(4 * Math.log2(scale)) / 4), cells = new Map();
    for (const item of items) {
      const [x, y] = item.position, key = Math.floor(x / spacing) * 1e6 + Math.floor(y / spacing);
      const isNear = other => other && Math.max(Math.abs(other.position[0] - x), Math.abs(other.position[1] - y)) < spacing;
      if (![0, -1e6, 1e6].some(column => [0, -1, 1].some(row => isNear(cells.get(key + column + row))))) cells.set(key, item);
    }
    return [...cells.values()];
  }

  // Returns whether the item's thumbnail is ready.
  #loadThumbnail(item) {
    if (!item.image && this.#pendingCount < Scatter.MAX_PENDING) {
      const onload = () => { this.#pendingCount--; this.requestDraw(); };
      const onerror = () => { onload(); explainImageError(item); };
      this.#pendingCount++;
      item.image = createElement("img", {src: getThumbnailUrl(item), onload, onerror});
    }
    return item.image?.complete && item.image.naturalWidth;
  }

  #createLassoPath() {
    return new Path2D(`M${this.lasso.map(({x, y}) => `${x} ${y}`).join("L")}Z`);
  }
}
