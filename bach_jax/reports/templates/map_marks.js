// The borders of a slide's targets, which are its listed regions and windows: {center, label, rings}.
// A window has no `rings`. `scale` is screen pixels per image pixel.

class MapMarks {
  static #STYLES = {
    deciding: {color: "#000", width: 2.5, dash: [], legend: "Region that decides the prediction"},
    selected: {color: "#e00000", width: 2.5, dash: [7, 5], legend: "Selected"},
    listed: {color: "#000", width: 0.7, dash: []},
  };
  selected;

  // `decidingIndex` is null if no region decides the prediction.
  constructor(targets = [], decidingIndex = null, cellSize = null) {
    [this.targets, this.deciding, this.cellSize] = [targets, targets[decidingIndex], cellSize];
  }

  createLegend() {
    return ["deciding", "selected"].filter(role => this[role]).map(role => {
      const {color, dash, legend} = MapMarks.#STYLES[role], style = `border-top-style: ${dash.length ? "dashed" : "solid"}; color: ${color}`;
      return createElement("span", {}, createElement("span", {className: "line-swatch", style}), legend);
    });
  }

  paint(context, scale) {
    if (this.deciding) this.#paintBorder(context, this.deciding, "deciding", scale);
    if (this.selected) this.#paintBorder(context, this.selected, "selected", scale);
  }

  // A printout has no links from the lists to the map, so every target gets a border and its label.
  paintForPrint(context, [width, height], scale) {
    for (const target of this.targets) this.#paintBorder(context, target, "listed", scale);
    this.paint(context, scale);
    context.save();
    context.scale(1 / scale, 1 / scale);
    Object.assign(context, {font: "600 12px system-ui, sans-serif", textAlign: "center", textBaseline: "middle", strokeStyle: "#000", lineWidth: 1});
    const anchors = this.targets.map(({center}) => center.map(value => value * scale));
    const boxes = anchors.map(([x, y]) => [x, y, 6, 6]);  // no label covers a target's center
    const labelBoxes = this.targets.map(({label}, index) => {
      const size = [Math.min(160, context.measureText(label).width) + 6, 16];
      boxes.push(findFreeBox(anchors[index], size, boxes, [width * scale, height * scale]));
      context.stroke(new Path2D(`M ${anchors[index]} L ${boxes.at(-1).slice(0, 2)}`));
      return boxes.at(-1);
    });
    labelBoxes.forEach(([x, y, boxWidth, boxHeight], index) => {
      const rectangle = [x - boxWidth / 2, y - boxHeight / 2, boxWidth, boxHeight];
      context.fillStyle = "#fff";
      context.fillRect(...rectangle);
      context.strokeRect(...rectangle);
      context.fillStyle = "#000";
      context.fillText(this.targets[index].label, x, y + 1, boxWidth - 6);
    });
    context.restore();
  }

  #paintBorder(context, {center: [x, y], rings}, role, scale) {
    const path = new Path2D(), [width, height] = this.cellSize, style = MapMarks.#STYLES[role];
    if (!rings) path.rect(x - width / 2, y - height / 2, width, height);
    for (const ring of rings ?? []) ring.forEach((point, i) => i ? path.lineTo(...point) : path.moveTo(...point));
    context.save();
    context.setLineDash(style.dash.map(length => length / scale));
    for (const [strokeStyle, lineWidth] of [["#fff", 2 * style.width], [style.color, style.width]]) {
      Object.assign(context, {strokeStyle, lineWidth: lineWidth / scale, lineJoin: "round"}).stroke(path);
    }
    context.restore();
  }
}

// Returns the box nearest to `anchor` that is inside the canvas and overlaps none of `boxes`.
// A box is its center's x and y, its width and its height.
function findFreeBox(anchor, [width, height], boxes, canvasSize) {
  const clamp = (value, length, limit) => Math.max(length / 2 + 1, Math.min(value, limit - length / 2 - 1));
  for (let step = 0; ; step++) {
    const radius = 16 + step / 2, angle = (step - 3) * Math.PI / 6;
    const x = clamp(anchor[0] + radius * Math.cos(angle), width, canvasSize[0]);
    const y = clamp(anchor[1] + radius * Math.sin(angle), height, canvasSize[1]);
    const overlaps = box => Math.abs(box[0] - x) < (box[2] + width) / 2 + 2 && Math.abs(box[1] - y) < (box[3] + height) / 2 + 2;
    if (!boxes.some(overlaps) || radius > Math.max(...canvasSize)) return [x, y, width, height];
  }
}
