// The controls with which a slide's page in `bach-jax view` corrects its map.

import {CorrectionStore} from "./correction_store.js";
import {RegionLayers} from "./region_layers.js";

const SAVE_TIMEOUT_MS = 600_000;
const resolveUrl = name => new URL(name, import.meta.url);
const fetchText = async name => (await fetch(resolveUrl(name))).text();
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

const store = new CorrectionStore(resolveUrl(slidePage.key), slidePage.key, render, showRejection);
const panel = getElement("corrections"), notice = createElement("p", {id: "model-notice", className: "notice", hidden: true});
let layers, selectedId = null, showsBefore = false, shownResults = slidePage.savedResults;
let errorMessage = "", unconfirmedClass = null, isSaving = false;

function showRejection(message) {
  errorMessage = `The change was not saved. ${message}`;
}

// An assignment of the same text would clear the user's selection, and repeat the announcement.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const countUnclassified = () => [...store.regions.values()].filter(region => !region.label).length;
const isUpdating = () => store.isRefitRequested || store.status.isUpdating;
const isMapCurrent = () => store.model && store.model.version === store.status.version && !store.status.isStale && !store.pendingEdits.length;

function describeStatus() {
  const {task, isStale, savedPath, regionCount, ignoredLabels} = store.status;
  if (layers.activeShape === "Polygon") return "Click or tap each vertex, and then the first one again.";
  if (layers.activeShape) return "Click or tap two opposite corners.";
  if (selectedId && !store.regions.get(selectedId).label) return "Pick the region's class.";
  if (store.failure) return "";
  if (store.pendingEdits.length) return "Saving the region…";
  if (isSaving) return "Saving the model…";
  if (task) return task;
  if (isUpdating()) return "Updating the map…";
  const unused = [...countUnclassified() ? [`${formatCount(countUnclassified(), "region")} without a class`] : [], ...(ignoredLabels ?? []).map(label => `the label "${label}"`)];
  const suffix = unused.length ? ` Not used: ${unused.join(", ")}.` : "";
  if (isStale) return `The regions are saved. Press Update map to apply them.${suffix}`;
  if (savedPath) return `The model is saved in ${savedPath}`;
  if (regionCount) return `The map includes all regions. The model is not saved yet.${suffix}`;
  return `Draw a region where the map is wrong.${slideInfo.annotations ? ` The dashed outlines of ${slideInfo.annotations.name} are used too.` : ""}${suffix}`;
}

function describeFailure() {
  const {failure, pendingEdits, isStorageFull} = store, isStopped = !failure.status || failure.status === 403;
  const cause = isStopped ? "bach-jax view has stopped, or was restarted with a new address." : failure.message;
  if (!pendingEdits.length) return `${cause} All regions are saved.`;
  const count = `${formatCount(new Set(pendingEdits.map(edit => edit.id)).size, "region")} NOT saved.`;
  if (!isStopped || isStorageFull) return `${count} ${cause} Keep this page open: it retries.`;
  return `${count} ${cause} This browser keeps the changes. To save them, start bach-jax view with --port ${location.port} and open this slide at its new address.`;
}

function describeModel() {
  const {regionCount, slideCount, annotationFiles} = store.status;
  if (showsBefore) return "Before: this page shows the original model, as the saved results do.";
  if (!isMapCurrent()) return "After, out of date: the regions have changed since this map was computed.";
  const files = annotationFiles.length > 2 ? [formatCount(annotationFiles.length, "annotation file")] : annotationFiles;
  const sources = [`${formatCount(regionCount, "region")} on ${formatCount(slideCount, "slide")}`, ...files].join(" and ");
  return `After: this page shows the model refitted on ${sources}. The index and the saved results are unchanged.`;
}

function renderEditor(region, classes) {
  const editor = getElement("region-editor");
  const signature = JSON.stringify([classes, region?.label]);
  if (editor.hidden && region) {  // keep the editor off the region
    const {y} = viewer.map.latLngToContainerPoint(layers.getBounds(selectedId).getCenter());
    editor.classList.toggle("is-above", y > viewer.map.getSize().y / 2);
  }
  editor.hidden = !region;
  if (editor.dataset.signature === signature) return;
  editor.dataset.signature = signature;
  getElement("region-classes").replaceChildren(...classes.map(([name, color]) => {
    const swatch = createElement("span", {className: "swatch", style: `background: rgb(${color})`});
    return createElement("button", {ariaPressed: name === region?.label, onclick: () => setClass(name)}, swatch, name);
  }));
}

const listTextBlocks = () => document.querySelectorAll("header, #viewer > .toolbar");

// Text and toolbars do not shrink again, so that the map stays still between Before and After.
function showResults(results) {
  for (const element of listTextBlocks()) {
    element.style.boxSizing = "border-box";
    element.style.minHeight = `${element.getBoundingClientRect().height}px`;
  }
  slidePage.showResults(shownResults = results);
}

function render() {
  const {regions, model, status, failure} = store;
  if (!regions.has(selectedId)) selectedId = null;
  const results = model && !showsBefore ? model.results : slidePage.savedResults;
  if (results !== shownResults) showResults(results);
  const {classes, colors} = (model?.results ?? results).classConfig;
  const classColors = new Map([...status.classes, ...classes.map((name, index) => [name, colors[index]])]);
  layers.render(regions, classColors, selectedId);
  renderEditor(regions.get(selectedId), [...classColors]);
  notice.hidden = !model;
  if (model) setText(notice, describeModel());

  for (const shape of ["Polygon", "Rectangle"]) getElement(`draw-${shape.toLowerCase()}`).ariaPressed = layers.activeShape === shape;
  for (const [id, isPressed] of [["show-before", showsBefore], ["show-after", !showsBefore]]) {
    Object.assign(getElement(id), {disabled: !model, ariaPressed: Boolean(model) && isPressed});
  }
  const hasRegions = status.isStale || status.version || [...regions.values()].some(region => region.label);
  getElement("undo").disabled = !store.undoStack.length;
  getElement("update-map").disabled = Boolean(!hasRegions || failure || isUpdating());
  getElement("update-map").classList.toggle("is-due", Boolean(status.isStale));
  getElement("save-model").disabled = Boolean(!isMapCurrent() || failure || isUpdating() || isSaving || status.savedPath);
  const error = failure ? describeFailure() : errorMessage || status.error || "";
  setText(getElement("correction-status"), describeStatus());
  setText(getElement("correction-error"), error);
  getElement("correction-error").hidden = !error;
}

function selectRegion(id) {
  [selectedId, unconfirmedClass] = [id, null];
  getElement("region-editor").hidden = true;
  render();
  if (id) viewer.map.getContainer().scrollIntoView({block: "nearest"});
}

function editRegion(id, replacement) {
  errorMessage = "";
  store.edit(id, replacement);
}

function setClass(label) {
  const region = store.regions.get(selectedId);
  if (region && region.label !== label) editRegion(selectedId, {...region, label});
  selectRegion(null);
}

async function addClass(event) {
  event.preventDefault();
  const input = getElement("new-class"), id = selectedId;
  try {
    const {name, similar} = store.failure ? {name: input.value} : await store.request("class", {name: input.value});
    if (id !== selectedId) return;
    if (!similar || name === unconfirmedClass) {
      input.value = "";
      return setClass(name);
    }
    unconfirmedClass = name;
    errorMessage = `"${name}" resembles the class "${similar}". Pick that class, or press Add again to create a new one.`;
  } catch (error) {
    errorMessage = error.message;
  }
  render();
}

function updateMap() {
  [errorMessage, showsBefore] = ["", false];
  store.requestRefit();
  selectRegion(null);
}

// A map that matched the regions follows them back.
function undo() {
  const wasCurrent = isMapCurrent() || isUpdating();
  errorMessage = "";
  store.undo();
  if (wasCurrent) store.requestRefit();
}

async function saveModel() {
  [errorMessage, isSaving] = ["", true];
  render();
  try {
    store.status.savedPath = (await store.request("save", {version: store.model.version}, SAVE_TIMEOUT_MS)).path;
  } catch (error) {
    errorMessage = `The model was not saved. ${error.message}`;
  }
  isSaving = false;
  store.refresh();
}

function showBefore(value) {
  showsBefore = value;
  render();
}

function handleKey(event) {
  if (event.target.matches("input[type=text], input[type=search]") || event.altKey || event.shiftKey && event.key !== "B") return;
  const key = event.key.toLowerCase(), comparison = showsBefore ? "show-after" : "show-before";
  const editorIds = selectedId ? {delete: "delete-region", backspace: "delete-region", escape: "close-editor"} : {};
  const id = (event.ctrlKey || event.metaKey ? {z: "undo"} : {b: comparison, ...editorIds})[key];
  if (id) getElement(id).click();
}

async function createControls() {
  const [html, css] = await Promise.all(["corrections.html", "leaflet-geoman.css"].map(fetchText));
  panel.innerHTML = html;
  panel.prepend(createElement("style", {}, css));  // the page's policy allows only inline styles
  getElement("prediction").before(notice);
  const editor = viewer.map.getContainer().appendChild(getElement("region-editor"));
  L.DomEvent.disableClickPropagation(editor).disableScrollPropagation(editor);
  L.DomEvent.on(editor, "click", L.DomEvent.stopPropagation);
  layers = new RegionLayers(viewer.map, {
    onCreate(geometry) {
      const id = crypto.randomUUID();
      editRegion(id, {label: "", geometry});
      selectRegion(id);
    },
    onReshape: (id, geometry) => editRegion(id, {...store.regions.get(id), geometry}),
    onSelect: selectRegion,
    onModeChange: () => setTimeout(render),
  });
  if (slideInfo.annotations) layers.showAnnotations(slideInfo.annotations.geometries);

  let pointerType, width = innerWidth;
  panel.onpointerdown = event => pointerType = event.pointerType;
  const startDrawing = shape => {
    selectRegion(null);
    layers.toggleDrawing(shape, pointerType !== "mouse");
  };
  const clickHandlers = {
    "draw-polygon": () => startDrawing("Polygon"),
    "draw-rectangle": () => startDrawing("Rectangle"),
    "undo": undo,
    "update-map": updateMap,
    "show-before": () => showBefore(true),
    "show-after": () => showBefore(false),
    "save-model": saveModel,
    "delete-region": () => editRegion(selectedId, null),
    "close-editor": () => selectRegion(null),
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
  getElement("new-class-form").onsubmit = addClass;
  getElement("correction-status").title = `Regions are saved in ${slideInfo.path}`;
  document.addEventListener("keydown", handleKey);
  addEventListener("resize", () => {
    if (width !== innerWidth) for (const element of listTextBlocks()) element.style.minHeight = "";
    width = innerWidth;
  });
  addEventListener("beforeunload", event => store.pendingEdits.length && event.preventDefault());
}

const slideInfo = await store.request("open", {});
if (slideInfo.refusal) {
  panel.append(createElement("p", {id: "correction-status", className: "muted"}, `This map cannot be corrected here. ${slideInfo.refusal}`));
} else {
  await createControls();
  store.synchronizeForever();
}
