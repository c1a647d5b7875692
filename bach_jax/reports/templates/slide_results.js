// Displays what create_slide_results returns. The view, the layer and the opacity are kept.

function showResults(results) {
  Object.assign(config, results.classConfig);
  for (const [id, html] of Object.entries(results.html)) getElement(id).innerHTML = html;
  viewer.setGrid(results.grid, results.targets, results.decidingIndex);

  const buttons = document.querySelectorAll("[data-target]");
  for (const button of buttons) {
    button.onclick = () => {
      for (const other of buttons) other.ariaCurrent = other.dataset.target === button.dataset.target ? "true" : null;
      viewer.goToTarget(results.targets[button.dataset.target]);
    };
  }

  viewer.setOverlay(null);
  if (!results.flagged) return;
  const toggle = getElement("flagged-toggle"), image = createElement("img", {src: results.flagged.url});
  image.onload = toggle.onchange = () => toggle.isConnected && viewer.setOverlay(toggle.checked ? {image, box: results.flagged.box} : null);
}
