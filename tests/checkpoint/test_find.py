import sys

import pytest

from minillm import MinillmError, load_model
from minillm.checkpoint.find import find


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minillm.checkpoint.hub.fetch", lambda repo, *_, **__: f"Hub: {repo}")
    for name in ("weights/mine", "weights/owner/model", "runs/first"):
        (tmp_path / name).mkdir(parents=True)


def test_a_folder_then_weights_then_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    assert find("runs/first", None) == find("~/runs/first/", None) == tmp_path / "runs/first"
    assert find("mine", None) == find("weights/mine", None) == tmp_path / "weights/mine"
    assert find("owner/model", None) == tmp_path / "weights/owner/model"
    assert find("owner/other-0.5B", None) == "Hub: owner/other-0.5B"


def test_source_outlasts_a_change_of_directory(folder):
    source = load_model("llama", device="cpu").source
    assert (source.name, source.folder) == ("llama", folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs/frist", r"no folder 'runs/frist'; did you mean runs.first\?"),
        ("mien", r"did you mean weights.mine\?"),
        ("weights/zzz", "no folder 'weights/zzz'$"),
        ("./a/b", r"no folder '\./a/b'$"),
        ("a/b/c", "no folder 'a/b/c'$"),
        ("~nobody-of-this-name/b", "no folder"),
        ("zzz", "here or under weights/; a Hub id has the form OWNER/NAME"),
        ("https://huggingface.co/owner/other", "give its Hub id, owner/other"),
        ("", "name is empty"),
    ],
)
def test_a_mistyped_path_never_reaches_the_hub(name, message):
    with pytest.raises(MinillmError, match=message):
        find(name, None)


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs special rights there")
def test_files_broken_links_and_revisions(folder, tmp_path):
    (tmp_path / "weights/moved").symlink_to(tmp_path / "gone")
    with pytest.raises(MinillmError, match="is a file: give the folder"):
        find("llama/model.safetensors", None)
    with pytest.raises(MinillmError, match=r"is a link to .*gone, which does not exist"):
        find("moved", None)
    with pytest.raises(MinillmError, match="only a Hub model has revisions"):
        find("mine", "v2")
