"""What tuning does with all that it finds in its folder."""

import os
import random
import resource
import shutil
from pathlib import Path

import pytest
import torch

import octile
from octile._cli import main
from octile._measure import workloads
from octile._measure.shape import PRODUCTS, UNGROUPED, Shape
from octile._runtime import tuning
from octile._tune import again, api, search, specialize, tuner

# Saved by earlier builds. Never regenerate them. The second has every op and option.
DATA = Path(__file__).parent / "data"
SAMPLES = {DATA / "cpu-291f96d43bbae7b9.plans": 4, DATA / "cpu-0d4000646fa7f58d.plans": 22}


@pytest.fixture(autouse=True)
def no_search(monkeypatch):
    monkeypatch.setattr(workloads, "_ROTATED_BYTES", 0)
    monkeypatch.setattr(tuner, "search", lambda product, *_: search.Outcome(product.plans[0], 1, 1))


def tune(*shapes, device="cpu", **options):
    with torch.device("cpu"):
        return octile.tune(shapes, device=device, progress=False, **options)


def requests_in(text):
    lines = [line for line in text.splitlines() if " : " in line]
    return {tuple(map(int, line.partition(":")[0].split())) for line in lines}


def tuned_requests(gpu=None):
    return {entry.request for entry in tuning.table(gpu).entries}


def tuned_rows():
    return sorted(request.rows for request in tuned_requests())


def files_in(folder):
    return {path.name: path.is_dir() or path.read_bytes() for path in folder.iterdir()}


def set_aside(path):
    """Under this name it is not used, like another build's table."""
    return path.rename(path.with_name("earlier.plans"))


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.write_text("mine")])
def test_a_users_files_are_left_alone(tuning_dir, make):
    tuning_dir.mkdir()
    table = tuning.table(None).path
    for name in ("draft", "lock", "cpu-notes.plans", table.name, table.with_suffix(".lock").name):
        make(tuning_dir / name)
    before = files_in(tuning_dir)
    tune("4x64x128")
    tune("8x64x128")
    assert tuned_rows() == [4, 8]
    assert files_in(tuning_dir) == before | {
        f"{table.stem}-2.plans": tuning.table(None).path.read_bytes()
    }


@pytest.mark.parametrize(
    ("start", "line_end"), [(b"", b"\r\n"), (b"\xef\xbb\xbf", b"\n"), (b"\xef\xbb\xbf", b"\r\n")]
)
def test_a_table_that_was_saved_on_windows_is_the_same_table(tuning_dir, capfd, start, line_end):
    tune("4x64x128")
    table = tuning.table(None)
    table.path.write_bytes(start + table.path.read_bytes().replace(b"\n", line_end))
    assert tuning.table(None) == table
    tune("8x64x128")
    assert (tuned_rows(), tuning.table(None).path) == ([4, 8], table.path)
    assert not capfd.readouterr().err


def test_a_damaged_table_stays_and_counts_again_once_it_is_repaired(tuning_dir, capsys):
    tune("4x64x128")
    path = tuning.table(None).path
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    tune("8x64x128")
    assert (tuned_rows(), path.read_bytes()) == ([8], whole[:-5])
    main(["info"])
    assert f"{path} is damaged" in capsys.readouterr().out
    path.write_bytes(whole)
    assert tuned_rows() == [4, 8]


def test_a_write_that_is_cut_off_loses_nothing(tuning_dir):
    tune("4x64x128")
    before, limits = files_in(tuning_dir), resource.getrlimit(resource.RLIMIT_FSIZE)
    octile.gemm(*[octile.quantize(torch.ones(8, 128))] * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(RuntimeError, match=r"cannot write .*\.plans: File too large"):
            tuning.save_last_plan()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tuning_dir) == before


def test_a_table_has_an_ordinary_files_permissions_and_keeps_its_own(tuning_dir):
    tune("4x64x128")
    path = tuning.table(None).path
    (tuning_dir / "ordinary").touch()
    assert path.stat().st_mode == (tuning_dir / "ordinary").stat().st_mode
    path.chmod(0o660)
    tune("8x64x128")
    assert path.stat().st_mode & 0o777 == 0o660


@pytest.mark.parametrize("name", [b"a\tb", b"a\nb", b"\xff\xfe", b"\x1b[2J", "é \u2028".encode()])
def test_any_name_does_for_the_folder(tuning_dir, monkeypatch, capfd, name):
    folder = tuning_dir / os.fsdecode(name)
    monkeypatch.setenv("OCTILE_TUNING_DIR", str(folder))
    folder.mkdir(parents=True)
    (folder / os.fsdecode(b"cpu-" + name + b".plans")).write_text("mine")
    assert main(["tune", "4x64x128", "--device", "cpu"]) == main(["info"]) == 0
    assert (tuning.table(None).path.parent, tuned_rows()) == (folder, [4])
    out, err = capfd.readouterr()
    naming_it = [line for line in (out + err).split("\n") if ".plans" in line]
    assert len(naming_it) == 4
    assert all(line.isprintable() and str(tuning_dir) in line for line in naming_it)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_an_earlier_builds_table_is_listed_and_tuned_again(tuning_dir, capsys, sample):
    tuning_dir.mkdir()
    copy = Path(shutil.copy(sample, tuning_dir))
    main(["info"])
    assert f"{SAMPLES[sample]} plans in {copy}, which was made by" in capsys.readouterr().out
    assert main(["tune", "--again", "--device", "cpu"]) == 0
    stored = requests_in(sample.read_text())
    assert len(stored) == SAMPLES[sample]
    assert tuned_requests() == stored
    assert copy.read_bytes() == sample.read_bytes()


def test_tuning_again_merges_tables_and_passes_over_damaged_ones(tuning_dir, capsys):
    tuning_dir.mkdir()
    for sample in SAMPLES:
        (tuning_dir / sample.name).write_bytes(sample.read_bytes().replace(b"\n", b"\r\n"))
    (tuning_dir / "cpu-cut.plans").write_bytes(sample.read_bytes()[:-5])
    results = tune(again=True)
    assert tuned_requests() == requests_in("".join(sample.read_text() for sample in SAMPLES))
    options = [(r.batch_invariant, r.num_sms) for r in results if r.shape == "16x256x512"]
    assert options == [(False, None), (True, None), (False, 7)]
    assert "cpu-cut.plans is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("op", PRODUCTS)
def test_tuning_again_covers_the_same_calls(device, tuning_dir, op):
    draw, gpu = random.Random(op), 0 if device == "cuda" else None
    for _ in range(12):
        groups = 1 if op in UNGROUPED else draw.choice([1, 2, 5, 16])
        m, n = draw.choice([1, 2, 13, 64, 65, 100, 200]), draw.choice([1, 8, 128])
        shape = Shape(op, groups, m, n, draw.choice([1, 16, 100, 128, 160, 192, 300]))
        options = {"batch_invariant": draw.random() < 0.3, "num_sms": draw.choice([None, 9])}
        tune(str(shape), device=device, **options)
    before = tuned_requests(gpu)
    set_aside(tuning.table(gpu).path)
    assert not tuned_requests(gpu)
    tune(again=True, device=device)
    assert tuned_requests(gpu) == before


def test_tuning_again_specializes_what_was_specialized(tuning_dir):
    tune("4x64x128", "8x64x128")
    tuning.save_last_plan(b"a kernel")
    set_aside(tuning.table(None).path)
    tune("8x64x128")
    jobs = api._distinct(again.stored_jobs(None))
    assert [(job.shape.m, job.specialize) for job in jobs] == [(4, False), (8, True)]


def test_tuning_again_compiles_the_same_kernels(gpu, tuning_dir, monkeypatch):
    monkeypatch.setattr(specialize, "rematch", lambda general, specialized: (10, 5))
    tune("16x520x1024", device=gpu, specialize=True)
    tune("32x520x1024", device=gpu)
    before = tuning.table(0)
    assert before.contents() == "2 plans (1 specialized)"
    set_aside(before.path)
    tune(again=True, device=gpu)
    assert set(tuning.table(0).entries) == set(before.entries)


def test_tuning_again_says_what_it_cannot_do(tuning_dir):
    with pytest.raises(ValueError, match="nothing to tune again, since no table for cpu"):
        tune(again=True)
    with pytest.raises(ValueError, match="keep their own batch_invariant and num_sms"):
        tune(again=True, num_sms=7)
    assert not tuning_dir.exists()
