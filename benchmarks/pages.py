"""Times the pages of `predict` in Chromium: a very large slide, and an index of 10,000 images.

python -m benchmarks.pages
"""

import dataclasses
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import bach_jax
from bach_jax.cohorts import synthetic
from bach_jax.reports.index_page import IndexEntry, IndexPage
from bach_jax.reports.page_files import LinkedFile
from bach_jax.reports.previews import PreviewWriter
from bach_jax.reports.tables import create_prediction_row
from benchmarks import inputs
from benchmarks.jobs.command import COMMAND
from benchmarks.measurement import create_parser, open_workdir, print_header, print_row

SLIDE_SIZE, TISSUE_SIZE = (100_000, 80_000), 32_000
IMAGE_COUNT = 10_000
# Returns the seconds from setting a view to the first frame after its last tile has loaded.
_TIME_VIEW = """return (async (x, y, zoom) => {
  const start = performance.now();
  let tiles;
  viewer.map.eachLayer(layer => tiles = layer);
  viewer.map.setView([-y, x], zoom, {animate: false});
  if (tiles.isLoading()) await new Promise(resolve => tiles.once("load", resolve));
  await new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
  return (performance.now() - start) / 1000;
})(...arguments)"""
_IS_LOADED = """return slide.tiles[0].image?.complete
  && getElement("status").textContent.startsWith("Full resolution")"""


def launch_chromium() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    options.add_argument("--headless")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium has no sandbox for root
    driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
    screen = {"width": 1920, "height": 1080, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    return driver


def train_tiny_run(workdir: Path) -> Path:
    """Its predictions do not matter, so it has two steps and few windows."""
    if not (workdir / "run").exists():
        overrides = {
            "data.root": synthetic.write_cohort(workdir / "cohort", patients_per_class=2),
            "data.mpp": inputs.MPP,
            "crops.stride": 512,
            "split.folds": 2,
            "split.fold": 0,
            "train.steps": 2,
            "train.checks": 0,
        }
        bach_jax.train(bach_jax.load_config("demo", overrides), workdir / "run")
    return workdir / "run"


def time_slide_page(run_path: Path, workdir: Path, driver: webdriver.Chrome) -> None:
    output_directory = workdir / "slide"
    if not output_directory.exists():
        slide = inputs.write_sparse_slide(workdir / "large.svs", SLIDE_SIZE, TISSUE_SIZE)
        bach_jax.predict(run_path, slide, output_directory)
    print(f"\nA slide of {SLIDE_SIZE[0]:,}×{SLIDE_SIZE[1]:,}, in a viewport of 1920×1080")
    print_header("View", "Median seconds", "Maximum")
    command = [*COMMAND, "view", output_directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.findall(r"http\S+", server.stdout.readline())[0]
            start = time.perf_counter()
            driver.get(url + "large.html")
            WebDriverWait(driver, 60, 0.02).until(lambda _: driver.execute_script(_IS_LOADED))
            megabytes = (output_directory / "large.html").stat().st_size / 1e6
            print_row(f"Opening {megabytes:.0f} MB", f"{time.perf_counter() - start:.2f}", "")
            rng = np.random.default_rng(0)
            for factor in (1, 1.6, 2, 4, 6.6, 8, 16):  # 1.6 and 6.6 load the most pixels
                margin, seconds = 800 * factor, []  # so that tissue fills the viewport
                for center in rng.uniform(margin, TISSUE_SIZE - margin, (5, 2)).tolist():
                    driver.find_element("id", "reset-view").click()  # unloads the tiles
                    seconds.append(driver.execute_script(_TIME_VIEW, *center, -np.log2(factor)))
                cells = (f"{value:.2f}" for value in (np.median(seconds), max(seconds)))
                print_row(f"Downsampled {factor}×", *cells)
        finally:
            server.terminate()


def time_index_page(
    run_path: Path, workdir: Path, driver: webdriver.Chrome, image_path: Path | None
) -> None:
    """Repeat one image's pixels and windows, with random probabilities."""
    predictor, rng = bach_jax.load(run_path), np.random.default_rng(0)
    image = predictor.read(image_path or np.tile(synthetic.draw("nests_smooth", rng), (4, 4, 1)))
    (template,), entries = predictor.predict_inputs([image]), []
    (output_directory := inputs.remove_directory(workdir / "index")).mkdir()
    previews = PreviewWriter(output_directory, predictor.classes, {})
    times = [time.perf_counter()]
    for index, probabilities in enumerate(rng.dirichlet(np.ones(4), IMAGE_COUNT)):
        prediction = dataclasses.replace(template, probabilities=probabilities)
        file = LinkedFile(workdir / f"images/{index}.tif", [0, 0])
        entries.append(IndexEntry(create_prediction_row(str(file.path), prediction), file))
        previews.add(file, entries[-1].row, prediction, image.image.pixels)
    times.append(time.perf_counter())
    index_page = IndexPage(entries, predictor.classes, previews.metadata)
    index_page.write_page(output_directory, output_directory)
    index_page.write_links(output_directory)
    times.append(time.perf_counter())
    driver.get((output_directory / "index.html").as_uri())
    times.append(time.perf_counter())

    page_size = (output_directory / "index.html").stat().st_size
    total_size = sum(path.stat().st_size for path in output_directory.rglob("*"))
    print(
        f"\n{IMAGE_COUNT:,} images: {total_size / 1e6:.0f} MB, {page_size / 1e6:.1f} in the index"
    )
    print_header("Stage", "Seconds")
    stages = ("Writing thumbnails and heat maps", "Writing the index", "Opening the index")
    for stage, seconds in zip(stages, np.diff(times), strict=True):
        print_row(stage, f"{seconds:.2f}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", choices=("slide", "index"))
    parser.add_argument("--image", type=Path, help="a real image, for realistic thumbnail sizes")
    parser.add_argument("--workdir", type=Path, help="keeps the slide and its predictions")
    arguments = parser.parse_args()
    with open_workdir(arguments.workdir) as workdir, launch_chromium() as driver:
        run_path = train_tiny_run(workdir)
        if arguments.only != "index":
            time_slide_page(run_path, workdir, driver)
        if arguments.only != "slide":
            time_index_page(run_path, workdir, driver, arguments.image)


if __name__ == "__main__":
    main()
