import pytest

from canonjax.io.atomic import atomic_write


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "model.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_permissions_and_links_behave_as_with_a_plain_write(tmp_path):
    plain, path, link = tmp_path / "plain", tmp_path / "out", tmp_path / "link"
    plain.write_text("")
    with atomic_write(path) as file:
        file.write(b"first")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    with atomic_write(link, text=True) as file:
        file.write("°C")
    assert link.is_symlink() and path.read_bytes() == "°C".encode() and path.stat().st_mode & 0o777 == 0o640


def test_errors_name_the_path_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"out\.csv"), atomic_write(tmp_path / "absent" / "out.csv"):
        pass
    with pytest.raises(IsADirectoryError), atomic_write(tmp_path):
        pass
