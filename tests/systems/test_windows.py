"""What Windows and macOS do otherwise, imitated on Linux."""

import ntpath
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mlic_fast import _files, _system
from mlic_fast.data.tags import table
from mlic_fast.data.tags.sidecars import Sidecars
from tests.fixtures import make_squares

HERE = Path(__file__).parent
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the imitation reads /proc")


def as_on_windows(*arguments, folder):
    variables = {"PYTHONPATH": str(HERE / "windows"), "PYTHONIOENCODING": "cp1252"}
    variables |= {"PYTHONWARNDEFAULTENCODING": "1", "MLIC_FAST_DEVICE": "cpu"}
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=600)


@on_linux
@pytest.mark.slow
def test_a_script_with_no_guard_trains_resumes_and_tags(tmp_path):
    make_squares(tmp_path, 24, names=("红", "green", "blue"))
    done = as_on_windows(HERE / "windows_job.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
    assert (tmp_path / "started").read_text() == "once " and (tmp_path / "workers").exists()
    assert "000.png,红," in done.stdout.decode()
    assert "红" in (tmp_path / "000.txt").read_text("utf-8")
    assert "红" in (tmp_path / "000.png.xmp").read_text("utf-8")


@on_linux
@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import fcntl", "Windows has no fcntl"),
        ("import os; os.setpgid", "Windows has no os.setpgid"),
        ("import os; f = open('a', 'wb'); os.remove('a')", "being used"),
        ("open('a', 'w')", "EncodingWarning"),
    ],
)
def test_the_imitation_catches_a_planted_fault(tmp_path, code, error):
    done = as_on_windows("-c", f"__name__ = 'mlic_fast.planted'; {code}", folder=tmp_path)
    assert done.returncode == 1 and error in done.stderr.decode()


@pytest.mark.parametrize("windows", [False, True])
def test_a_change_that_keeps_the_size_and_the_mtime_is_seen(tmp_path, monkeypatch, windows):
    (file := tmp_path / "a.png").write_bytes(b"first")
    facts = file.stat()
    monkeypatch.setattr(_system, "_WINDOWS", windows)
    before = _system.file_version(str(file))
    while file.stat().st_ctime_ns == facts.st_ctime_ns:
        file.write_bytes(b"other")
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    if windows:  # whose ctime stays
        monkeypatch.setattr(os, "stat", lambda *_, **__: facts)
    assert _system.file_version(str(file)) != before


@pytest.mark.parametrize(
    ("image", "cell"),
    [
        (r"C:\set\in\a.jpg", "in/a.jpg"),
        (r"D:\a.jpg", "D:/a.jpg"),
        (r"\\nas\p\a.jpg", "//nas/p/a.jpg"),
    ],
)
def test_a_table_names_a_picture_from_its_own_folder(monkeypatch, image, cell):
    for module in (_system, table):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=ntpath, sep=ntpath.sep))
    assert table.image_cell(image, r"C:\set") == cell


@pytest.mark.parametrize(
    ("windows", "typed"),
    [(False, r"'runs\a' 'my run' --delimiter '|'"), (True, r'runs\a "my run" --delimiter "|"')],
)
def test_a_printed_command_suits_the_shell(monkeypatch, windows, typed):
    monkeypatch.setattr(_system, "_WINDOWS", windows)
    assert _system.shell_words(r"runs\a", Path("my run"), "--delimiter", "|") == typed


@on_linux
@pytest.mark.parametrize("windows", [False, True])
def test_files_are_staged_in_private_unless_they_would_stay_so(tmp_path, monkeypatch, windows):
    monkeypatch.setattr(_system, "_WINDOWS", windows)
    (usual := tmp_path / "usual").mkdir()
    with _files.staged(tmp_path) as staging:
        assert staging.stat().st_mode & 0o777 == (
            usual.stat().st_mode & 0o777 if windows else 0o700
        )
    assert not staging.exists()


def test_a_table_that_excel_holds_is_refused_before_the_work(tmp_path, monkeypatch):
    (file := tmp_path / "tags.csv").touch()
    assert table.checked_table(file) == file

    def held(*_, **__):
        raise PermissionError(13, "the file is being used by another process")

    monkeypatch.setattr(Path, "open", held)
    with pytest.raises(ValueError, match="open in another program"):
        table.checked_table(file)


@pytest.mark.slow
def test_compiling_with_no_compiler_is_refused_in_one_message(tmp_path):
    command = [sys.executable, "-m", "mlic_fast.cli", "train", make_squares(tmp_path, 8)]
    variables = {"CXX": str(tmp_path / "absent"), "MLIC_FAST_DEVICE": "cpu"}
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "cache")
    command += ["--out", tmp_path / "run", "--compile"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 2 and "needs a C++ compiler" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["a.txt", "a.TXT"])
def test_a_disk_that_ignores_case_has_a_sidecar_once(tmp_path, monkeypatch, name):
    (tmp_path / "a.jpg").touch()
    (tmp_path / name).write_text("cat")
    lstat = os.lstat

    def ignoring_case(path, **how):
        return lstat(tmp_path / name if Path(path).name.lower() == "a.txt" else path, **how)

    monkeypatch.setattr(os, "lstat", ignoring_case)
    changes = Sidecars("txt", "merge").write(tmp_path / "a.jpg", ["dog"])
    assert [(change.file.name, change.action) for change in changes] == [(name, "updated")]
    assert (tmp_path / name).read_text().split() == ["cat,", "dog"]
