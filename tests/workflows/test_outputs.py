"""A command replaces only what the same job wrote, and leaves nothing stale."""

import contextlib
import os
import pathlib
import shutil

import numpy as np
import pytest
from support import generated_images, slides
from support.common import copy_run_with_changes, create_quick_config, read_csv

import bach_jax
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.core.errors import InputError
from bach_jax.workflows.compare import compare
from bach_jax.workflows.evaluate import evaluate
from bach_jax.workflows.explain import explain
from bach_jax.workflows.export import export
from bach_jax.workflows.inputs import PredictOptions
from bach_jax.workflows.outputs import open_output_directory
from bach_jax.workflows.predict import predict
from bach_jax.workflows.stain import stain
from bach_jax.workflows.train import train


def read_files(directory):
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}


@contextlib.contextmanager
def assert_refused_and_unchanged(directory, message):
    before = read_files(directory)
    with pytest.raises(InputError, match=message):
        yield
    assert read_files(directory) == before


@pytest.fixture
def image_path(tmp_path):
    return generated_images.save_image(
        tmp_path / "in/cords_smooth/a.png", slides.draw_tissue("cords_smooth")
    )


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict", "predictions.csv"),
        ("predict", "embeddings.npy"),
        ("predict", "index.html"),
        ("evaluate", "metrics.json"),
        ("evaluate", "figures/roc.pdf"),
        ("explain", "a.gradcam.npy"),
        ("stain", "a.png"),
        ("compare", "comparison.csv"),
    ],
)
def test_no_command_replaces_a_users_file(run, image_path, tmp_path, command, name):
    output_directory = tmp_path / "out"
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("mine")
    commands = {
        "predict": lambda: predict(run.path, [image_path], output_directory, embeddings=True),
        "evaluate": lambda: evaluate(run.path, tmp_path / "in", output_directory, mpp=0.5),
        "explain": lambda: explain(run.path, [image_path], output_directory),
        "stain": lambda: stain([image_path], "macenko", image_path, output_directory),
        "compare": lambda: compare([run.path], output_directory),
    }
    with assert_refused_and_unchanged(output_directory, f"{name} would be lost"):
        commands[command]()


def test_evaluate_keeps_its_input_table_and_the_users_notes(run, image_path, tmp_path):
    output_directory = tmp_path / "out"
    (output_directory / "figures").mkdir(parents=True)
    (output_directory / "figures/mistake_notes.docx").write_text("mine")
    (output_directory / "predictions.csv").write_text(f"file,label\n{image_path},cords_smooth\n")
    with assert_refused_and_unchanged(output_directory, "would be lost"):
        evaluate(run.path, output_directory / "predictions.csv", output_directory, mpp=0.5)

    table = (output_directory / "predictions.csv").rename(output_directory / "labels.csv")
    predicted = bach_jax.load(run.path).predict(image_path).label
    for label in (next(name for name in run.classes if name != predicted), predicted):
        table.write_text(f"file,label\n{image_path},{label}\n")
        accuracy = evaluate(run.path, table, output_directory, mpp=0.5)["accuracy"]
        assert (output_directory / "report.html").exists() and accuracy == (label == predicted)
    assert (output_directory / "figures/mistake_notes.docx").read_text() == "mine"
    for other in (output_directory / "predictions.csv", tmp_path / "in"):
        with assert_refused_and_unchanged(output_directory, "another run, cohort"):
            evaluate(run.path, other, output_directory, mpp=0.5)


def test_a_repeated_training_command_keeps_the_users_notes(run, cohort, tmp_path, without_page):
    notes = shutil.copytree(run.path, tmp_path / "run") / "figures/mistake_notes.docx"
    notes.write_text("mine")
    train(create_quick_config(cohort), tmp_path / "run")
    assert notes.read_text() == "mine"
    (tmp_path / "run/predictions.csv").write_text("corrected by me")
    with assert_refused_and_unchanged(tmp_path / "run", "edited"):
        train(create_quick_config(cohort), tmp_path / "run")


def test_export_replaces_only_an_export_of_the_same_run(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    for name in ("fold_0/model.safetensors", "run.json"):
        with assert_refused_and_unchanged(copy, "not an export of this run"):
            export(copy, copy / name)
    for size in ((256, 256), (300, 256)):
        export(copy, copy / "model.stablehlo", size)
    with assert_refused_and_unchanged(copy, "not an export of this run"):
        export(copy_run_with_changes(run, tmp_path / "other", mpp=0.3), copy / "model.stablehlo")


def test_later_images_are_appended_and_an_edited_table_is_kept(run, image_path, tmp_path):
    output_directory, other = (
        tmp_path / "out",
        generated_images.save_image(tmp_path / "b.png", slides.draw_tissue("nests_smooth")),
    )
    predict(run.path, [image_path], output_directory, embeddings=True)
    first_rows, first_embedding = (
        read_csv(output_directory / "predictions.csv"),
        np.load(output_directory / "embeddings.npy"),
    )
    predict(run.path, [other], output_directory)
    assert read_csv(output_directory / "predictions.csv")[1:] == first_rows
    embeddings = np.load(output_directory / "embeddings.npy")
    assert np.isfinite(embeddings).all()
    np.testing.assert_array_equal(embeddings[1:], first_embedding)
    assert len(list(output_directory.glob(".pages/*.small.jpg"))) == 2
    assert image_path.name in (output_directory / "index.html").read_text()
    with assert_refused_and_unchanged(output_directory, f"{image_path.name} with --vote"):
        predict(run.path, [other], output_directory, options=PredictOptions(vote="majority"))
    with assert_refused_and_unchanged(output_directory, "another run"):
        predict(copy_run_with_changes(run, tmp_path / "other", mpp=0.3), [other], output_directory)

    moved = shutil.copytree(output_directory, tmp_path / "moved", copy_function=shutil.copyfile)
    predict(run.path, [other], moved)
    with (output_directory / "predictions.csv").open("a") as table:
        table.write("checked by me\n")
    with assert_refused_and_unchanged(output_directory, "edited"):
        predict(run.path, [other], output_directory)


def test_image_has_one_row_that_is_removed_when_it_changes(run, image_path, tmp_path, caplog):
    output_directory, other = (
        tmp_path / "out",
        generated_images.save_image(tmp_path / "b.png", slides.draw_tissue("nests_smooth")),
    )
    predict(run.path, [image_path, other], output_directory)
    (tmp_path / "link").symlink_to(tmp_path)
    predict(run.path, [tmp_path / "link/b.png"], output_directory)
    assert len(read_csv(output_directory / "predictions.csv")) == 2
    generated_images.save_image(other, slides.draw_tissue("cords_smooth"))
    predict(run.path, [image_path], output_directory)
    assert [row["file"] for row in read_csv(output_directory / "predictions.csv")] == [
        str(image_path)
    ]
    assert "b.png has changed" in caplog.text


def test_slide_and_its_symlink_have_separate_results(run, tmp_path):
    slide = slides.write_svs(tmp_path / "slides/a.svs", slides.draw_section()[:640, :768])
    slide.with_name("b.svs").symlink_to(slide.name)
    for _ in range(2):
        predict(run.path, [slide.parent], tmp_path / "out")
        assert len(read_csv(tmp_path / "out/predictions.csv")) == 2
        assert len(list((tmp_path / "out").glob("[ab].*"))) == 6


def test_api_returns_a_latin1_file_name(run, image_path, tmp_path):
    path = image_path.rename(tmp_path / os.fsdecode(b"caf\xe9.png"))
    for _ in range(2):
        assert bach_jax.predict(run.path, path, tmp_path / "out").file.tolist() == [str(path)]


def test_later_slides_are_appended_and_name_collisions_are_refused(run, tmp_path):
    pixels, output_directory = slides.draw_section()[:640, :768], tmp_path / "out"
    first, same_name, second = (
        slides.write_svs(tmp_path / name, pixels) for name in ("d1/x.svs", "d2/x.svs", "d2/y.svs")
    )
    predict(run.path, [first], output_directory)
    with assert_refused_and_unchanged(output_directory, r"holds the results of .*d1/x\.svs"):
        predict(run.path, [same_name], output_directory)
    predict(run.path, [second], output_directory, embeddings=True)
    assert [row["file"] for row in read_csv(output_directory / "predictions.csv")] == [
        str(second),
        str(first),
    ]
    assert len(np.load(output_directory / "embeddings.npy")) == 2

    before = read_csv(output_directory / "x.tiles.csv")
    slides.write_svs(first, pixels[::-1].copy())
    predict(run.path, [first], output_directory)
    assert read_csv(output_directory / "x.tiles.csv") != before
    assert len(read_csv(output_directory / "predictions.csv")) == 2


def test_slide_results_with_other_options_or_pixels_are_not_mixed(run, tmp_path, caplog):
    pixels, output_directory = slides.draw_section()[:640, :768], tmp_path / "out"
    first, second = (slides.write_svs(tmp_path / name, pixels) for name in ("x.svs", "y.svs"))
    unscaled_run = copy_run_with_changes(run, tmp_path / "unscaled_run", mpp=None)
    predict(unscaled_run, [first], output_directory, options=PredictOptions(0.5))
    for options, name in (
        (PredictOptions(1), "run-mpp"),
        (PredictOptions(0.5, vote="majority"), "vote"),
    ):
        with assert_refused_and_unchanged(output_directory, f"x.svs with --{name}"):
            predict(unscaled_run, [second], output_directory, options=options)
    predict(unscaled_run, [second, first], output_directory, options=PredictOptions(0.6))
    assert len(read_csv(output_directory / "predictions.csv")) == 2

    slides.write_svs(first, pixels[::-1].copy())
    predict(unscaled_run, [second], output_directory, options=PredictOptions(0.6))
    assert [row["file"] for row in read_csv(output_directory / "predictions.csv")] == [str(second)]
    assert not list(output_directory.glob("x.*"))
    assert "x.svs has changed" in caplog.text


def test_slide_row_is_not_dropped_when_its_record_is_missing(predicted_slide, run, image_path):
    slide, predicted = predicted_slide
    directory = shutil.copytree(predicted, image_path.parents[2] / "out")
    (directory / ".pages/results.npz").unlink()
    with assert_refused_and_unchanged(directory, r"files of .*a\.svs but no record"):
        predict(run.path, [image_path], directory)
    predict(run.path, [slide, image_path], directory)
    rows = read_csv(directory / "predictions.csv")
    assert len(rows) == 2
    assert rows[:1] == read_csv(predicted / "predictions.csv")


def test_outputs_are_excluded_from_training_data(run, image_path, tmp_path, caplog):
    root = tmp_path / "in"
    generated_images.save_image(root / "nests_smooth/b.png", slides.draw_tissue("nests_smooth"))
    expected = ["cords_smooth/a.png", "nests_smooth/b.png"]
    explain(run.path, [image_path], root / "explained")
    stain([root], "reinhard", image_path, root / "normalized")
    moved = shutil.copytree(root, tmp_path / "moved")
    for directory in (root, moved, root / "normalized"):
        assert [sample.file for sample in read_cohort(directory).samples] == expected
    assert "since they are results of bach-jax: explained/a.gradcam.png" in caplog.text
    assert "since `stain` made them" in caplog.text

    for name in ("cords_smooth", "nests_smooth"):
        stain([root / name], "reinhard", image_path, tmp_path / "one_by_one" / name)
    assert [sample.file for sample in read_cohort(tmp_path / "one_by_one").samples] == expected


def test_page_assets_are_never_inputs(run, image_path, tmp_path):
    root = tmp_path / "in"
    for output_directory in (root, root / "results", root, tmp_path / "elsewhere"):
        predict(run.path, [root], output_directory)
        assert [row["file"] for row in read_csv(output_directory / "predictions.csv")] == [
            str(image_path)
        ]
        (output_directory / ".written-by-predict.jsonl").unlink()  # also if the journal is lost
        for name in ("index.html", "predictions.csv"):
            (output_directory / name).unlink()


def test_stain_keeps_the_scale(image_path, tmp_path):
    generated_images.save_image(
        image_path.with_name("b.tif"), generated_images.draw_image(0), dpi=(101_600, 101_600)
    )
    stain([tmp_path / "in"], "reinhard", image_path, tmp_path / "out")
    assert [sample.mpp for sample in read_cohort(tmp_path / "out").samples] == [None, 0.25]


def test_stain_repeats_but_never_mixes_two_methods(image_path, tmp_path):
    for _ in range(2):
        stain([image_path], "macenko", image_path, tmp_path / "out")
    with assert_refused_and_unchanged(tmp_path / "out", "another run, cohort or reference"):
        stain([image_path], "reinhard", image_path, tmp_path / "out")


@pytest.mark.parametrize("move_count", range(4))
def test_command_interrupted_while_moving_its_files_can_be_repeated(
    tmp_path, monkeypatch, move_count
):
    def write(text):
        with open_output_directory(tmp_path, "test") as outputs, outputs.stage_files() as directory:
            for name in "abc":
                (directory / name).write_text(text)

    def replace_until_interrupt(path, target):
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return replace(path, target)

    write("old")
    replace = pathlib.Path.replace
    for attempt in range(3):
        countdown = iter(range(move_count, -1, -1))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(pathlib.Path, "replace", replace_until_interrupt)
            write(f"attempt {attempt}")
    write("new")
    assert list(read_files(tmp_path).values()) == [b"new"] * 3
