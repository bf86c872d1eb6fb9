"""With this folder on PYTHONPATH, the package meets Windows' limits in every new process.

Other libraries keep the real modules, as they have code of their own for Windows.
"""

import builtins
import io
import os
import signal
import sys
import types
import warnings

ABSENT = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
OS_LACKS = "chown fchown fdatasync fork getpgid geteuid getuid killpg mkfifo nice pread preadv"
OS_LACKS += " pwrite register_at_fork sched_getaffinity setpgid setsid statvfs sysconf uname"
OS_LACKS += " O_DIRECTORY O_NOFOLLOW O_NONBLOCK"
SIGNAL_LACKS = "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm pthread_sigmask sigwaitinfo"


def without(module, names="", **changed):
    class Narrowed(types.ModuleType):
        def __getattr__(self, name):
            if name in names.split():
                raise AttributeError(f"Windows has no {module.__name__}.{name}")
            return changed[name] if name in changed else getattr(module, name)

    return Narrowed(module.__name__)


NARROWED = {
    "os": without(os, OS_LACKS, access=lambda path, mode: os.access(path, mode)),
    "signal": without(signal, SIGNAL_LACKS),
    "sys": without(sys, platform="win32"),
}
real_import = builtins.__import__


def narrowed_import(name, globals=None, *rest, **keywords):
    if (globals or {}).get("__name__", "").startswith("mlic_fast"):
        if name in ABSENT:
            raise ModuleNotFoundError(f"Windows has no {name}")
        if name in NARROWED:
            return NARROWED[name]
    return real_import(name, globals, *rest, **keywords)


def files_in_use():
    with io.FileIO("/proc/self/maps") as maps:
        mapped = {os.fsdecode(line.split(None, 5)[-1]) for line in maps.readall().splitlines()}
    return mapped | {os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")}


def keep_files_in_use(event, arguments):
    """Windows neither deletes, moves nor replaces a file that is open or mapped."""
    if event in ("os.remove", "os.rename"):
        names = arguments[: 1 if event == "os.remove" else 2]
        for name in {os.path.realpath(os.fsdecode(each)) for each in names} & files_in_use():
            if not name.startswith("/dev/shm"):
                raise PermissionError(13, "the file is being used by a process", name)


builtins.__import__ = narrowed_import
sys.addaudithook(keep_files_in_use)
warnings.filterwarnings("error", category=EncodingWarning, module="mlic_fast")
