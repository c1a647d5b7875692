// The links to other inputs, and the page's own URL: slide.html?layer=Invasive#x=5120&y=2048&mpp=0.5.
// x and y are level-0 pixels of the file, as in the table of windows. mpp is µm per screen pixel.

function enableNavigation(slide, links) {
  let urlTimer;

  function updateLinks() {
    getElement("index").href = viewer.controls.addChoicesToUrl(`${config.rootUrl}index.html`);
    for (const id of ["previous", "next", "previous-slide", "next-slide"]) {
      const element = getElement(id), link = links[id];
      element.hidden = !link;
      if (link) Object.assign(element, {href: viewer.controls.addChoicesToUrl(config.rootUrl + link.href), title: link.name});
    }
  }

  function updateUrl() {
    const url = new URL(viewer.controls.addChoicesToUrl(location)), [center, mpp] = viewer.getLocation() ?? [];
    const [x, y] = center?.map((value, axis) => Math.round(value + slide.origin[axis])) ?? [];
    url.hash = center ? new URLSearchParams({x, y, mpp: Number(mpp.toPrecision(3))}) : "";
    if (url.href !== location.href) history.replaceState(null, "", url);
  }

  // Browsers limit the rate of replaceState.
  function scheduleUrlUpdate() {
    clearTimeout(urlTimer);
    urlTimer = setTimeout(updateUrl, 200);
  }

  function goToUrlLocation() {
    const fragment = new URLSearchParams(location.hash.slice(1));
    const [x, y, mpp] = ["x", "y", "mpp"].map(name => parseFloat(fragment.get(name)));
    if (isFinite(x + y)) viewer.goToLocation([x - slide.origin[0], y - slide.origin[1]], mpp > 0 ? mpp : undefined);
  }

  if (links) {
    document.querySelector("nav").hidden = false;
    getElement("position").textContent = links.position;
    viewer.controls.addEventListener("change", updateLinks);
    updateLinks();
  }
  goToUrlLocation();
  addEventListener("hashchange", goToUrlLocation);
  viewer.map.on("moveend click", scheduleUrlUpdate);
  viewer.controls.addEventListener("change", scheduleUrlUpdate);
}
