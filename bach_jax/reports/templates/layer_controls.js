// The heat map's layer, opacity and visibility, and their legend. The user's choices apply to every
// later image. They reach the next page in its URL's query, because file: pages share no storage in Firefox.

class LayerControls extends EventTarget {
  #layers = [];
  #chosenName;
  #toggle = getElement("heat-map-toggle");
  #slider = getElement("opacity");
  layer;

  constructor() {
    super();
    const query = new URLSearchParams(location.search);
    this.#chosenName = query.get("layer");
    this.#toggle.checked = query.get("heat-map") !== "off";
    this.#slider.value = Number(query.get("opacity")) || 0.5;
    this.#toggle.onchange = this.#slider.oninput = () => this.#update();
  }

  // 0 if the heat map is hidden.
  get opacity() {
    return this.layer && this.#toggle.checked ? this.#slider.valueAsNumber : 0;
  }

  // Returns `url` with the choices that differ from the defaults.
  addChoicesToUrl(url) {
    const {checked} = this.#toggle, {value} = this.#slider;
    const choices = {layer: this.#chosenName, opacity: value !== "0.5" && value, "heat-map": !checked && "off"};
    return Object.assign(new URL(url, location), {search: new URLSearchParams(Object.entries(choices).filter(entry => entry[1]))}).href;
  }

  setLayers(layers) {
    this.#layers = layers;
    this.layer = layers.find(layer => layer.name === this.#chosenName) ?? layers[0];
    for (const layer of layers) {
      const onclick = () => {
        [this.layer, this.#chosenName, this.#toggle.checked] = [layer, layer.name, true];
        this.#update();
      };
      layer.button = createElement("button", {onclick}, ...layer.color && !layer.isScore ? [this.#createSwatch(layer.color)] : [], layer.name);
    }
    getElement("layers").replaceChildren(...layers.map(layer => layer.button));
    this.#toggle.disabled = this.#slider.disabled = !layers.length;
    this.#update();
  }

  createLegend() {
    if (!this.opacity) return [];
    const {name, color, isEvidence, isScore} = this.layer;
    const createEntry = (...children) => createElement("span", {}, ...children);
    if (!color) return config.classes.map((className, i) => createEntry(this.#createSwatch(config.colors[i]), className));
    const colorBar = createElement("span", {className: "color-bar"});
    const start = isScore ? `${formatColor(config.colors[0], 0.8)}, transparent` : formatColor(color, 0);
    colorBar.style.background = `linear-gradient(to right, ${start}, ${formatColor(color, 0.8)}), #e8aacd`;
    if (isScore) return [createEntry(`Score of each window alone: −1 (${config.classes[0]})`, colorBar, `+1 (${config.classes[1]})`)];
    return [isEvidence ? createEntry("Evidence for the prediction: none", colorBar, "maximum") : createEntry(`Probability of ${name}: 0%`, colorBar, "100%")];
  }

  #createSwatch(color) {
    return createElement("span", {className: "swatch", style: `background: ${formatColor(color)}`});
  }

  #update() {
    for (const layer of this.#layers) layer.button.ariaPressed = layer === this.layer && this.#toggle.checked;
    this.dispatchEvent(new Event("change"));
  }
}
