import pytest

from minillm import MinillmError
from minillm.analysis.results import claim, default_folder, replacing

RUN = {"command": "detect", "model": "team/my model", "model_fingerprint": "abc", "settings": {"seed": 0, "at": (1, 2)}}
OTHER = RUN | {"settings": {"seed": 1, "at": (1, 2)}}
FILES = ["summary.json"]


def finish(folder, run):
    with claim(folder, run, FILES):
        (folder / "summary.json").write_text(str(run))


def test_a_folder_takes_the_same_run_again_and_no_other(tmp_path):
    finish(tmp_path, RUN)
    with pytest.raises(MinillmError, match="with another seed: choose"):
        finish(tmp_path, OTHER)
    assert (tmp_path / "summary.json").read_text() == str(RUN)
    finish(tmp_path, RUN)


@pytest.mark.parametrize("name", ["summary.json", "run.json"])
def test_a_file_from_elsewhere_is_kept(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(MinillmError, match=f"already holds a {name}"):
        finish(tmp_path, RUN)
    assert (tmp_path / name).read_text() == "{}"


def test_a_folder_is_held_during_a_run_and_free_after_one_that_wrote_nothing(tmp_path):
    with claim(tmp_path, RUN, FILES), pytest.raises(MinillmError, match="another run is writing"):
        finish(tmp_path, OTHER)
    finish(tmp_path, OTHER)


def test_default_folders_differ_with_the_settings():
    assert default_folder(RUN) == default_folder(dict(reversed(RUN.items()))) != default_folder(OTHER)
    assert default_folder(RUN).as_posix().startswith("results/detect-my-model-")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def write_half():
        with replacing(tmp_path / "file") as file:
            file.write(b"ha")
            raise OSError("disk full")

    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
