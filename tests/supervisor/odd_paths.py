"""Tries each file syscall on each odd path, and prints its error and what it changed."""

import errno
import os
import shutil
import stat

TOP = os.path.abspath("tree")
LINKS = {"to_file": "file", "to_dir": "dir", "dangling": "absent", "loop": "loop"}
LINKS |= {f"absolute_{name}": f"{TOP}/{to}" for name, to in LINKS.items()}
LINKS["absolute_loop"] = f"{TOP}/absolute_loop"
NAMES = ["file", "dir", "full", "absent", "n" * 256, *LINKS]
PATHS = [name + end for name in NAMES for end in ("", "/", "/.", "/..", "/new")] + ["", "."]
CLOSED = 999


def opens(flags):
    return lambda path: os.close(os.open(path, flags, 0o600))


BY_PATH = {
    "stat": os.stat,
    "lstat": os.lstat,
    "readlink": os.readlink,
    "read": opens(os.O_RDONLY),
    "read, no follow": opens(os.O_RDONLY | os.O_NOFOLLOW),
    "write": opens(os.O_WRONLY),
    "create": opens(os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "create, no follow": opens(os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW),
    "create to read": opens(os.O_RDONLY | os.O_CREAT),
    "create new": opens(os.O_WRONLY | os.O_CREAT | os.O_EXCL),
    "truncate": lambda path: os.truncate(path, 1),
    "mkdir": os.mkdir,
    "mkfifo": os.mkfifo,
    "rmdir": os.rmdir,
    "unlink": os.unlink,
    "symlink": lambda path: os.symlink("file", path),
    "link from": lambda path: os.link(path, "other", follow_symlinks=False),
    "link to": lambda path: os.link("file", path),
    "rename from": lambda path: os.rename(path, "other"),
    "rename file to": lambda path: os.rename("file", path),
    "rename dir to": lambda path: os.rename("dir", path),
    "chmod": lambda path: os.chmod(path, 0o711),
    "lchown": lambda path: os.lchown(path, -1, -1),
    "utime": os.utime,
    "lutime": lambda path: os.utime(path, follow_symlinks=False),
}
BY_DESCRIPTOR = {
    "fchmod": lambda fd: os.fchmod(fd, 0o711),
    "fchown": lambda fd: os.fchown(fd, -1, -1),
    "futimens": os.utime,
    "fsetxattr": lambda fd: os.setxattr(fd, "nonsense", b""),
    "fremovexattr": lambda fd: os.removexattr(fd, "nonsense"),
    "mkdirat": lambda fd: os.mkdir("new", dir_fd=fd),
    "unlinkat": lambda fd: os.unlink("inner", dir_fd=fd),
    "fchmodat": lambda fd: os.chmod("inner", 0o711, dir_fd=fd),
    "openat": lambda fd: os.close(os.open("new", os.O_WRONLY | os.O_CREAT, dir_fd=fd)),
}


def make_tree():
    os.chdir(os.path.dirname(TOP))
    shutil.rmtree(TOP, ignore_errors=True)
    os.makedirs(f"{TOP}/dir"), os.mkdir(f"{TOP}/full"), os.chdir(TOP)
    for name in ("file", "full/inner"):
        with open(name, "w") as file:
            file.write("text")
    for name, to in LINKS.items():
        os.symlink(to, name)
    return listing()


def listing(directory="."):
    found = {(directory, os.stat(directory).st_mode, 0)}
    for entry in os.scandir(directory):
        if entry.is_dir(follow_symlinks=False):
            found |= listing(entry.path)
        else:
            info = entry.stat(follow_symlinks=False) if not entry.is_symlink() else None
            found.add((entry.path, info.st_mode if info else stat.S_IFLNK, info and info.st_size))
    return found


def attempt(what, function, argument):
    try:
        function(argument)
    except OSError as error:
        print(f"{what}: {errno.errorcode[error.errno]}")
        return
    changed = sorted(listing() ^ fresh, key=str)
    print(f"{what}: {changed}")
    if changed:
        make_tree()


os.umask(0o022)
fresh = make_tree()
for name, function in BY_PATH.items():
    for path in PATHS:
        attempt(f"{name} {path[-30:]!r}", function, path)
for name, function in BY_DESCRIPTOR.items():
    for fd in (CLOSED, -1, -100):
        attempt(f"{name} {fd}", function, fd)
    for path in ("file", "full"):
        for flags in (os.O_RDONLY, os.O_PATH):
            attempt(f"{name} {path} {flags}", function, fd := os.open(path, flags))
            os.close(fd)
