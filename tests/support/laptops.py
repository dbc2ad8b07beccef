"""Python processes that lack what macOS or Windows lacks. They still run on Linux, with its paths."""

import os
import subprocess
import sys
import textwrap

_MACOS = """
os.sched_getaffinity os.sched_setaffinity os.eventfd os.eventfd_read os.eventfd_write os.EFD_NONBLOCK os.EFD_CLOEXEC
os.fdatasync os.posix_fadvise os.POSIX_FADV_DONTNEED os.posix_fallocate os.copy_file_range os.splice os.pipe2
os.memfd_create os.pidfd_open os.O_PATH os.O_TMPFILE os.O_DIRECT os.getxattr os.setxattr os.listxattr
socket.TCP_KEEPIDLE socket.SO_PEERCRED socket.MSG_NOSIGNAL select.epoll select.POLLRDHUP
signal.sigwaitinfo signal.sigtimedwait signal.SIGRTMIN signal.pidfd_send_signal time.CLOCK_BOOTTIME
"""
_WINDOWS = """
fcntl grp pwd resource termios syslog
os.getuid os.geteuid os.getgid os.getegid os.getgroups os.chown os.fchown os.fchmod os.sysconf os.statvfs
os.pread os.preadv os.pwrite os.pwritev os.readv os.writev os.O_DIRECTORY os.O_NOFOLLOW os.O_CLOEXEC os.O_NONBLOCK
os.fork os.register_at_fork os.setsid os.killpg os.getpgid os.EX_CONFIG os.EX_TEMPFAIL socket.AF_UNIX select.poll
signal.SIGHUP signal.SIGKILL signal.SIGQUIT signal.SIGUSR1 signal.SIGUSR2 signal.SIGCHLD signal.SIGALRM signal.SIGPIPE
signal.SIGSTOP signal.SIGCONT signal.SIGTSTP signal.SIGWINCH signal.pthread_sigmask signal.sigwait signal.setitimer
"""
MISSING = {"macos": _MACOS.split(), "windows": (_MACOS + _WINDOWS).split()}

_REMOVE = """
# These choose their calls by the system's name, which stays Linux.
import asyncio, concurrent.futures.thread, multiprocessing, random, shutil, subprocess, tempfile, uuid
import functools, importlib, os, socket, sys
# Windows makes a pair of sockets without AF_UNIX, and Linux cannot.
socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)
for name in {missing!r}:
    module, _, attribute = name.partition(".")
    if attribute:
        vars(importlib.import_module(module)).pop(attribute, None)
    else:
        sys.modules[module] = None
"""

_WINDOWS_RULES = """
import contextlib, warnings
warnings.filterwarnings("ignore", category=EncodingWarning)
warnings.filterwarnings("error", category=EncodingWarning, module="rolloutd")

def open_files():
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(f"/proc/self/fd/{fd}")

def refuse_as_windows_does(event, arguments):
    if event in ("os.rename", "os.remove", "shutil.rmtree"):
        path = os.path.realpath(arguments[0])
        if any(held == path or held.startswith(path + "/") for held in open_files()):
            raise PermissionError(13, "The file is being used by another process", path)
    elif event == "open" and isinstance(arguments[0], str) and os.path.isdir(arguments[0]):
        if sys._getframe(1).f_globals["__name__"].startswith("rolloutd"):
            raise PermissionError(13, "A folder cannot be opened", arguments[0])

sys.addaudithook(refuse_as_windows_does)
"""


def python(system, code, *arguments):
    """Run `code`. On "windows", pipes have a legacy code page, and an open file cannot be renamed or deleted."""
    script, environment = _REMOVE.format(missing=MISSING[system]), dict(os.environ)
    if system == "windows":
        script += _WINDOWS_RULES
        environment |= {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}
    command = [sys.executable, "-c", script + textwrap.dedent(code), *map(str, arguments)]
    encoding = environment.get("PYTHONIOENCODING")
    return subprocess.run(command, capture_output=True, text=True, encoding=encoding, timeout=120, env=environment)


def cli(system, *arguments):
    return python(system, "import rolloutd.cli; rolloutd.cli.main()", *arguments)
