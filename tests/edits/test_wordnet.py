import shutil
import sys

import pytest

from floodingx_ext._edits import find_wordnet
from tests.edits.conftest import write_wordnet


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("floodingx_ext._edits.wordnet._SYSTEM", tmp_path / "usr")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    monkeypatch.setenv("NLTK_DATA", str(tmp_path / "variable"))


def test_its_own_synonyms_come_from_every_sense_and_are_not_inflected(wordnet):
    assert wordnet.synonyms("Films") == ["film", "movie", "Cinema", "coating", "shoot"]
    assert wordnet.synonyms("bought") == ["buy", "purchase"]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "root", ["given", "variable", "home/nltk_data", "venv/nltk_data", "usr/share/nltk_data"]
)
def test_it_is_found_where_nltk_keeps_it(tmp_path, wordnet, root, zipped):
    folder = write_wordnet(tmp_path / root / "corpora/wordnet")
    if zipped:
        shutil.make_archive(folder, "zip", folder.parent, "wordnet")
        shutil.rmtree(folder)
    assert find_wordnet(None, tmp_path / "given").fingerprint == wordnet.fingerprint


def test_debians_copy_serves_unless_a_folder_is_named(tmp_path, wordnet):
    with pytest.raises(FileNotFoundError, match="not in NLTK's data folders or in"):
        find_wordnet(None, None)
    write_wordnet(tmp_path / "usr/share/wordnet")
    assert find_wordnet(None, None).fingerprint == wordnet.fingerprint
    with pytest.raises(FileNotFoundError, match=r"not in .*mine"):
        find_wordnet(tmp_path / "mine", None)


def test_the_fingerprint_follows_the_content_and_a_missing_file_is_named(tmp_path, wordnet):
    folder = write_wordnet(tmp_path / "mine")
    (folder / "adj.exc").write_bytes(b"bigger big\r\nbiggest big")
    assert find_wordnet(folder).fingerprint == wordnet.fingerprint
    (folder / "adj.exc").write_text("")
    assert find_wordnet(folder).fingerprint != wordnet.fingerprint
    (folder / "adj.exc").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks adj\.exc"):
        find_wordnet(folder)
