// Decodes the grid of windows that WindowGrid.encode writes, and paints its layers.
// The coordinates of every canvas context are image pixels.

const NORMAL_OPACITY = 20;  // percent of the other classes', because normal tissue is most of a slide

const formatColor = (color, alpha = 1) => `rgb(${color.join(" ")} / ${alpha})`;

// A score is stored as its sigmoid, in percent, which resolves scores from -3 to 3.
function formatScore(percentage) {
  const score = Math.log(percentage / (100 - percentage));
  return Math.abs(score) <= 3 ? score.toFixed(1) : score > 0 ? "above 3" : "below -3";
}

class HeatMap {
  constructor(grid) {
    const decodeBase64 = text => Uint8Array.from(atob(text), character => character.charCodeAt(0));
    [this.rows, this.columns] = grid.shape;
    [this.origin, this.cellSize] = [grid.origin, grid.cellSize];
    this.labels = decodeBase64(grid.labels);  // the 1-based class of each cell, or 0 if it was not scored
    this.percentages = decodeBase64(grid.percentages);  // for each scored cell: each class, then the evidence
    this.channelCount = config.classes.length + grid.hasEvidence;
    let scoredCount = 0;
    this.offsets = Int32Array.from(this.labels, label => label ? this.channelCount * scoredCount++ : -1);

    const classes = config.classes.map((name, column) => ({name, column, color: config.colors[column]}));
    const evidence = {name: "Evidence", column: classes.length, color: config.evidenceColor, isEvidence: true};
    this.tissue = {color: [215, 215, 215]};  // a layer without a column is opaque in every scored cell
    if (config.hasClasses) this.layers = [grid.hasEvidence ? evidence : {name: "All classes"}, ...classes];
    else this.layers = [...grid.hasEvidence ? [evidence] : [], {...classes[1], name: "Score", isScore: true}];
  }

  // Returns lines of text for the evidence and the six most probable classes.
  formatValuesAt(x, y) {
    const column = Math.floor((x - this.origin[0]) / this.cellSize[0]);
    const row = Math.floor((y - this.origin[1]) / this.cellSize[1]);
    const start = column >= 0 && column < this.columns ? this.offsets[row * this.columns + column] : -1;
    if (!(start >= 0)) return ["Not scored"];
    const getPercentage = layer => this.percentages[start + layer.column];
    const layers = this.layers.filter(layer => layer.color);
    const topLayers = [...layers].sort((a, b) => getPercentage(b) - getPercentage(a)).slice(0, 6);
    const formatValue = layer => layer.isScore ? formatScore(getPercentage(layer)) : `${getPercentage(layer)}%`;
    return layers.filter(layer => layer.isEvidence || topLayers.includes(layer)).map(layer => `${layer.name} ${formatValue(layer)}`);
  }

  // `bounds` is the visible left, top, right and bottom. `scale` is screen pixels per image pixel.
  paint(context, layer, opacity, bounds, scale) {
    const screenCellSize = this.cellSize[0] * scale;
    context.save();
    context.translate(...this.origin);
    context.scale(...this.cellSize);
    context.imageSmoothingEnabled = layer.column < config.classes.length;
    context.globalAlpha = opacity;
    context.drawImage(layer.bitmap ??= this.createBitmap(layer), 0, 0);
    context.globalAlpha = 1;
    context.lineWidth = Math.min(2 / screenCellSize, layer.isEvidence ? 1 : 0.2);
    if (layer.isEvidence || (!layer.color && screenCellSize >= 4)) this.paintBorders(context, layer, bounds);
    context.restore();
  }

  createBitmap(layer) {
    const pixels = new ImageData(this.columns, this.rows);
    this.labels.forEach((label, cell) => {
      if (!label) return;
      const percent = layer.color ? this.percentages[this.offsets[cell] + layer.column] ?? 100 : config.isNormal[label - 1] ? NORMAL_OPACITY : 100;
      pixels.data.set(layer.color ?? config.colors[label - 1], 4 * cell);
      pixels.data[4 * cell + 3] = 2.55 * percent;
      // A score's sign selects the color, which is opaque from a magnitude of 1.
      if (layer.isScore) pixels.data.set([...config.colors[+(percent > 50)], Math.min(255, 11 * Math.abs(percent - 50))], 4 * cell);
    });
    const canvas = createElement("canvas", {width: this.columns, height: this.rows});
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    return canvas;
  }

  // Borders are opaque, so that a class or high evidence is still visible at a low opacity.
  paintBorders(context, layer, bounds) {
    const toCell = (axis, position) => Math.floor((position - this.origin[axis]) / this.cellSize[axis]);
    const getLabel = (column, row) => {
      const index = row * this.columns + column, label = column >= 0 && column < this.columns && this.labels[index];
      if (layer.isEvidence) return label && +(this.percentages[this.offsets[index] + layer.column] >= 50);
      return label && !config.isNormal[label - 1] && label;
    };
    const colors = layer.isEvidence ? [layer.color] : config.colors;
    const paths = colors.map(() => new Path2D()), inset = context.lineWidth;
    for (let row = Math.max(0, toCell(1, bounds[1])); row <= Math.min(this.rows - 1, toCell(1, bounds[3])); row++) {
      for (let column = Math.max(0, toCell(0, bounds[0])); column <= Math.min(this.columns - 1, toCell(0, bounds[2])); column++) {
        const label = getLabel(column, row);
        if (!label) continue;
        const path = paths[label - 1];
        if (getLabel(column - 1, row) !== label) path.rect(column, row, inset, 1);
        if (getLabel(column + 1, row) !== label) path.rect(column + 1 - inset, row, inset, 1);
        if (getLabel(column, row - 1) !== label) path.rect(column, row, 1, inset);
        if (getLabel(column, row + 1) !== label) path.rect(column, row + 1 - inset, 1, inset);
      }
    }
    paths.forEach((path, index) => {
      context.fillStyle = formatColor(colors[index]);
      context.fill(path);
    });
  }
}
