"""The syscalls that change files, as the supervisor carries them out for the tool."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Collection
from contextlib import suppress

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.launcher import linux
from sandboxd.supervisor import shortcut
from sandboxd.supervisor.files import Files, Refused, error
from sandboxd.supervisor.guard import Guard, is_in_packages, only_by_copying
from sandboxd.supervisor.held import MAX_BYTES, Held
from sandboxd.supervisor.notifications import Syscall
from sandboxd.supervisor.resolver import Location, NotSupervised, Resolver

_CWD = linux.AT_FDCWD
_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR = 0x100, 0x200
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_INT = 0x7FFFFFFF


class WouldBlock(Exception):
    """The tool must go on waiting, as for the reader of a FIFO."""


class Operations:
    """Each method takes a syscall's arguments, and returns a descriptor for the tool or None.

    It raises OSError to fail the syscall, and NotSupervised to leave it to the kernel.
    """

    def __init__(
        self, files: Files, guard: Guard, held: Held, resolver: Resolver, mounts: Collection[str]
    ) -> None:
        self._files, self._guard, self._held, self._resolver = files, guard, held, resolver
        self._mounts = mounts  # masks and read-only mounts within the grants
        self._immovable = {step for one in (*mounts, *guard.grants) for step in ancestors(one)}
        self._umask = -1
        self.refused_thread = 0
        # The kernel keeps these in place only against those in their mount namespace.
        self.mount_points: Collection[str] = ()

    def open(self, call: Syscall, at: int, address: int, flags: int, mode: int) -> tuple[int, int]:
        flags &= _INT
        if flags & os.O_PATH and not flags & os.O_DIRECTORY:
            raise NotSupervised
        spelt, is_new = call.path(at, address), flags & _EXCLUSIVE == _EXCLUSIVE
        # Before Linux 6.2, Landlock lets a file be truncated that is not opened for writing.
        # Without namespaces, it would also let a hidden one be read.
        unchecked = os.O_TRUNC | (os.O_CREAT if self._resolver.rights else 0)
        needs_us = flags & unchecked and flags & os.O_ACCMODE not in (os.O_WRONLY, os.O_RDWR)
        if flags & os.O_PATH:
            self._enter(call, spelt)
        if flags & os.O_PATH or (spelt == "/dev/null" and not needs_us):
            raise NotSupervised
        if flags & os.O_CREAT and not is_new and spelt.endswith(("/", "/.")):
            # It fails on the way to its last name, or else for that.
            self._resolver.find(call, f"{spelt}/-" if spelt[-1] == "." else spelt, follow=False)
            raise error(errno.EISDIR)
        follow = not (is_new or flags & os.O_NOFOLLOW)
        found = self._find(call, spelt, follow, always=bool(needs_us))
        if not found.is_ordinary:
            is_unnamed = flags & os.O_TMPFILE == os.O_TMPFILE
            found = found if is_unnamed else self._for_new(found, stat.S_IFREG, is_new)
        if not is_new:
            self._unshare(found)
        if flags & (os.O_CREAT | os.O_TMPFILE):
            self._adopt_umask(call)
        ours = flags | os.O_NOCTTY | (0 if is_new else os.O_NONBLOCK)
        ours |= os.O_NOFOLLOW if found.path else 0
        try:
            fd = os.open(found.name, ours, mode & 0o7777, dir_fd=found.directory)
        except OSError as failure:
            waits = failure.errno == errno.EAGAIN or (
                failure.errno == errno.ENXIO and _kind(found) == stat.S_IFIFO
            )
            raise WouldBlock if waits and not flags & os.O_NONBLOCK else failure from None
        self._resolver.closing(fd)
        if self._resolver.rights and found.path:
            self._resolver.rights.require_read(fd)
        if not (is_new or flags & os.O_NONBLOCK):
            fcntl.fcntl(fd, fcntl.F_SETFL, flags)
        return fd, flags & os.O_CLOEXEC

    def chdir(self, call: Syscall, address: int) -> None:
        with suppress(OSError):  # the memory of PID 1 cannot be read
            self._enter(call, call.path(_CWD, address))
        raise NotSupervised

    def _enter(self, call: Syscall, spelt: str) -> None:
        """Mounts the copy now. Someone who is already in a directory does not see a later mount."""
        call.paths = ()  # nothing is changed there, so it explains no failure
        with suppress(OSError):
            found = self._find(call, spelt, follow=True)
            if (top := self._top(found)) and _kind(found) == stat.S_IFDIR:
                self._held.hold(top)
                self._held.update()

    def truncate(self, call: Syscall, address: int, length: int) -> None:
        found = self._guarded(self._find(call, call.path(_CWD, address), True, always=True))
        self._unshare(found)
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        os.ftruncate(
            self._resolver.closing(os.open(found.name, flags, dir_fd=found.directory)), length
        )

    def mkdir(self, call: Syscall, at: int, address: int, mode: int) -> None:
        found = self._find(call, call.path(at, address))
        top = self._top(found, stat.S_IFDIR)
        # An empty directory runs nothing, and is what a held copy of it can be mounted on.
        if top and (top != found.path or top in self._held.copies):
            found, copy = self._resolver.hold(found, top), self._held.copies[top]
            if top == found.path and copy.is_removed:
                copy.is_removed = False
                return
        self._adopt_umask(call)
        os.mkdir(found.name, mode & 0o7777, dir_fd=found.directory)
        if top == found.path:
            self._held.new_directories.add(top)
        self._guard.note_new_directory(found.path)

    def mknod(self, call: Syscall, at: int, address: int, mode: int, _device: int) -> None:
        if stat.S_ISCHR(mode & 0xFFFF) or stat.S_ISBLK(mode & 0xFFFF):
            raise NotSupervised
        found = self._for_new(self._find(call, call.path(at, address)), stat.S_IFREG)
        self._adopt_umask(call)
        os.mknod(found.name, mode & 0xFFFF, dir_fd=found.directory)

    def symlink(self, call: Syscall, text: int, at: int, address: int) -> None:
        destination = call.text(text)
        found = self._for_new(self._find(call, call.path(at, address)), stat.S_IFLNK)
        os.symlink(destination, found.name, dir_fd=found.directory)
        if found.path in self._held.copies and _is_git(call):
            self._held.show_new_link(found.path, call.thread)

    def link(self, call: Syscall, old_at: int, old: int, at: int, new: int, flags: int) -> None:
        target = self._find(call, call.path(at, new))
        flags |= 0 if flags & linux.AT_SYMLINK_FOLLOW else _AT_SYMLINK_NOFOLLOW
        fd, source = self._open_existing(call, old_at, old, flags)
        if top := self._top(target, stat.S_IFMT(os.fstat(fd).st_mode)) or self._top(source):
            raise only_by_copying(top)
        if not is_in_packages(target.path) and self._unshare(source):
            fd = self._open_path(source)
        if not target.is_ordinary:
            self._guard.check_new_head(target.path)
        linux.linkat(f"self/fd/{fd}", target.directory, target.name)

    def unlink(self, call: Syscall, at: int, address: int, flags: int) -> None:
        if flags & _INT & ~_AT_REMOVEDIR:
            raise error(errno.EINVAL)
        found, is_directory = self._find(call, call.path(at, address)), flags & _AT_REMOVEDIR
        if found.path in self.mount_points:
            raise error(errno.EBUSY)
        if not found.is_ordinary:
            self._guard.check_removal(found.path)
        top = self._top(found)
        if self._held.copies and not top:
            self._held.check_removal(found.path)
        if top and not (is_directory and top == found.path and top not in self._held.copies):
            found = self._resolver.hold(found, top)
            if top == found.path and self._held.copies[top].original and not _kind(found):
                return  # the tool still sees what it has deleted
        (os.rmdir if is_directory else os.unlink)(found.name, dir_fd=found.directory)
        if is_directory and not top:
            self._held.removed(found.path)

    def rename(self, call: Syscall, old_at: int, old: int, at: int, new: int, flags: int) -> None:
        target = self._find(call, call.path(at, new))
        source = self._find(call, call.path(old_at, old))
        if not (kind := _kind(source)):
            raise error(errno.ENOENT)
        if source.path in self.mount_points or target.path in self.mount_points:
            raise error(errno.EBUSY)
        moves = [(source, target, kind)]
        if flags & _RENAME_EXCHANGE:
            moves.append((target, source, _kind(target)))
        tops = self._top(source), self._top(target, kind)
        if any(tops) or (flags & _RENAME_EXCHANGE and self._top(source, moves[-1][2])):
            return self._rename_held(source, target, kind, tops, flags)
        for move in moves:
            self._check_move(call, *move)
        linux.renameat2(source.directory, source.name, target.directory, target.name, flags & _INT)
        if any(kind == stat.S_IFDIR for _, _, kind in moves):
            self._held.removed(target.path)
            self._held.moved(source.path, target.path)
            self._resolver.forget_directories()
        elif target.name == "index" and not target.is_ordinary:
            self._held.refresh(call.thread)
        return None

    def chmod(self, call: Syscall, at: int, address: int | None, mode: int, flags: int) -> None:
        """Landlock does not cover modes, so the kernel never gets this one."""
        os.chmod(self.to_change(call, at, address, flags), mode & 0o7777)

    def setxattr(self, call: Syscall, at: int, address: int | None, flags: int, *rest: int) -> None:
        """Nor this one, since an ACL sets a mode."""
        name, value = call.text(rest[0]), call.read(rest[1], rest[2])
        os.setxattr(self.to_change(call, at, address, flags), name, value, rest[3] & _INT)

    def _find(
        self, call: Syscall, spelt: str, follow: bool = False, always: bool = False
    ) -> Location:
        """With `always`, also outside the grants, and nothing is left to the kernel.

        That would read the path again, and another thread may have changed it by then.
        """
        if not follow and spelt.rstrip("/").endswith(("/.", "/..")):
            raise error(errno.EISDIR) if always else NotSupervised  # the kernel will refuse it
        found = self._resolver.find(call, spelt, follow)
        if not found.path.startswith("/"):  # as for /dev/stdout
            path = os.readlink(found.path)
            is_named = path.startswith("/") and os.stat(found.path).st_nlink
            if self._resolver.is_supervised(path) and not is_named:
                return self._reopen_deleted(call, found)
            found = self._resolver.find(call, path if is_named else "/proc", follow=False)
        call.check()
        if found.directory < 0 or not (always or self._resolver.is_supervised(found.path)):
            raise error(errno.EACCES) if always else NotSupervised
        if self._resolver.rights:
            self._resolver.rights.require_write(found.path)
        if not found.is_ordinary:
            self._held.git.uncover(found.path)
        return found

    def _reopen_deleted(self, call: Syscall, found: Location) -> Location:
        """By a descriptor of our own, since the tool can swap its own for another file's."""
        fd = self._resolver.closing(os.open(found.path, os.O_PATH))
        call.check()
        info = os.fstat(fd)
        if info.st_nlink or not stat.S_ISREG(info.st_mode):
            raise error(errno.EACCES)
        if self._resolver.rights:
            self._resolver.rights.require_change(fd)
        return Location("", self._resolver.closing(os.open("self/fd", os.O_PATH)), str(fd), True)

    def _open_existing(
        self, call: Syscall, at: int, address: int | None, flags: int
    ) -> tuple[int, Location]:
        """An O_PATH descriptor of a file that is named by a path or by a descriptor, and where."""
        if address is None or (flags & linux.AT_EMPTY_PATH and not call.text(address)):
            found = Location(call.open_descriptor(at, is_by_path=address is not None), -1, "", True)
        else:
            spelt = call.path(at, address)
            follow = not flags & _AT_SYMLINK_NOFOLLOW or spelt.endswith("/")
            found = self._resolver.find(call, spelt, follow)
        if found.directory >= 0:
            fd = self._open_path(found)
        elif found.path.startswith("/"):
            raise error(errno.EPERM)
        else:
            fd = self._resolver.closing(os.open(found.path, os.O_PATH))
            path = self._files.as_the_tool_sees(os.readlink(f"self/fd/{fd}"))
            if self._resolver.is_supervised(path) and os.fstat(fd).st_nlink:
                found = self._resolver.find(call, path, follow=False)
        call.check()
        if self._resolver.rights:
            self._resolver.rights.require_change(fd)
        return fd, found

    def to_change(self, call: Syscall, at: int, address: int | None, flags: int) -> str:
        """A link to the file whose mode, owner, times or attributes are to change."""
        fd, found = self._open_existing(call, at, address, flags)
        if (top := self._top(found)) and not (top == found.path and self._is_new(top)):
            fd = self._open_path(self._resolver.hold(found, top))
        elif self._unshare(found):
            fd = self._open_path(found)
        return f"self/fd/{fd}"

    def _unshare(self, found: Location) -> bool:
        """Copies a package's file that is hard-linked, as pnpm and uv link the user's cache."""
        if not (is_in_packages(found.path) and self._guard.grant_of(found.path)):
            return False
        info = self._files.lstat(found.path)
        if is_shared := bool(info and stat.S_ISREG(info.st_mode) and info.st_nlink > 1):
            self._files.unshare(found.path)
        return is_shared

    def _open_path(self, found: Location) -> int:
        flags = os.O_PATH | os.O_NOFOLLOW | (os.O_DIRECTORY if found.name.endswith("/") else 0)
        return self._resolver.closing(
            os.open(found.name.rstrip("/"), flags, dir_fd=found.directory)
        )

    def _is_new(self, top: str) -> bool:
        is_made = top in self._held.new_directories and top not in self._held.copies
        return is_made and self._files.kind(top) == stat.S_IFDIR

    def _top(self, found: Location, kind: int = 0) -> str | None:
        """The auto-run file or directory that a change at `found` would be held under."""
        if found.is_ordinary:
            return None
        if top := self._held.top_of(found.path):
            return top
        if any(is_within(found.path, mount) for mount in self._mounts):
            return None  # the mount refuses it
        return self._guard.auto_run_prefix(found.path, kind)

    def _guarded(self, found: Location, kind: int = 0) -> Location:
        top = self._top(found, kind)
        return self._resolver.hold(found, top) if top else found

    def _for_new(self, found: Location, kind: int, exclusive: bool = True) -> Location:
        """Where to make a file that may not exist yet."""
        if found.is_ordinary:
            return found
        if not (top := self._top(found, kind)):
            self._guard.check_new_head(found.path)
            return found
        was_held = top in self._held.copies
        found = self._resolver.hold(found, top)
        if exclusive and was_held and not self._held.is_visible(top):
            with suppress(FileNotFoundError):  # the tool could not know that it is there
                os.unlink(found.name, dir_fd=found.directory)
        return found

    def _check_move(self, call: Syscall, source: Location, target: Location, kind: int) -> None:
        if kind != stat.S_IFDIR and not is_in_packages(target.path):
            self._unshare(source)
        if kind == stat.S_IFDIR:
            self._resolver.require_exclusive()
            if source.path in self._immovable:
                why = "a grant, a hidden file or a read-only file lies beneath it"
                raise Refused(source.path, f"{why}; move it outside the sandbox", errno.EBUSY)
            self._held.check_removal(target.path)
            self._guard.check_move(source.path, target.path)
        elif not target.is_ordinary:
            self._guard.check_new_head(target.path)
            if source.name == "index.lock" and target.name == "index":
                # Git goes on after a file that it could not write, and would call it modified.
                if call.thread == self.refused_thread:
                    raise error(errno.EPERM)
                self._held.flag_in_index(source.path, os.readlink(call.descriptor(_CWD)))

    def _rename_held(
        self,
        source: Location,
        target: Location,
        kind: int,
        tops: tuple[str | None, str | None],
        flags: int,
    ) -> None:
        if tops[0] and tops[0] == tops[1] and tops[0] not in (source.path, target.path):
            source, target = (self._resolver.hold(one, tops[0]) for one in (source, target))
            linux.renameat2(
                source.directory, source.name, target.directory, target.name, flags & _INT
            )
            return
        if kind not in (stat.S_IFREG, stat.S_IFLNK) or flags & ~_RENAME_NOREPLACE & _INT:
            raise only_by_copying(tops[1] or tops[0] or source.path)
        if source.path == target.path:
            return
        # By copying, so that no descriptor or hard link leads to the new file.
        source, target = self._guarded(source), self._for_new(target, kind, exclusive=False)
        if flags and _kind(target):
            raise error(errno.EEXIST)
        old = self._held.locate(source.path)
        if kind == stat.S_IFLNK:
            content = os.fsencode(self._files.readlink(old))
        else:
            content = self._files.read(old, MAX_BYTES)
        if tops[1] and tops[1] != target.path:
            self._held.check_move(tops[1], len(content))
        mode = os.lstat(source.name, dir_fd=source.directory).st_mode
        self._files.replace(self._held.locate(target.path), mode, content)
        self._held.update()  # first, since the source may be git's lock on the target
        self._files.remove(self._held.locate(source.path))
        self._held.touched.update(filter(None, tops))

    def _adopt_umask(self, call: Syscall) -> None:
        if (mask := call.umask()) != self._umask:
            os.umask(mask)
            self._umask = mask
            shortcut.forget()
        shortcut.allow_thread(call.thread, call.umask_expires())


def _is_git(call: Syscall) -> bool:
    with open(f"{call.thread}/comm", "rb") as name:
        return name.read().startswith((b"git\n", b"git-"))


def _kind(found: Location) -> int:
    try:
        return stat.S_IFMT(os.lstat(found.name.rstrip("/"), dir_fd=found.directory).st_mode)
    except FileNotFoundError:
        return 0


Handler = Callable[[Operations, Syscall, tuple[int, ...]], tuple[int, int] | None]
# Each syscall, in terms of its most general form.
HANDLERS: dict[str, Handler] = {
    "open": lambda ops, call, a: ops.open(call, _CWD, *a[:3]),
    "openat": lambda ops, call, a: ops.open(call, *a[:4]),
    "creat": lambda ops, call, a: ops.open(
        call, _CWD, a[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, a[1]
    ),
    "chdir": lambda ops, call, a: ops.chdir(call, a[0]),
    "truncate": lambda ops, call, a: ops.truncate(call, *a[:2]),
    "mkdir": lambda ops, call, a: ops.mkdir(call, _CWD, *a[:2]),
    "mkdirat": lambda ops, call, a: ops.mkdir(call, *a[:3]),
    "mknod": lambda ops, call, a: ops.mknod(call, _CWD, *a[:3]),
    "mknodat": lambda ops, call, a: ops.mknod(call, *a[:4]),
    "symlink": lambda ops, call, a: ops.symlink(call, a[0], _CWD, a[1]),
    "symlinkat": lambda ops, call, a: ops.symlink(call, *a[:3]),
    "link": lambda ops, call, a: ops.link(call, _CWD, a[0], _CWD, a[1], 0),
    "linkat": lambda ops, call, a: ops.link(call, *a[:5]),
    "unlink": lambda ops, call, a: ops.unlink(call, _CWD, a[0], 0),
    "rmdir": lambda ops, call, a: ops.unlink(call, _CWD, a[0], _AT_REMOVEDIR),
    "unlinkat": lambda ops, call, a: ops.unlink(call, *a[:3]),
    "rename": lambda ops, call, a: ops.rename(call, _CWD, a[0], _CWD, a[1], 0),
    "renameat": lambda ops, call, a: ops.rename(call, a[0], a[1], a[2], a[3], 0),
    "renameat2": lambda ops, call, a: ops.rename(call, *a[:5]),
    "chmod": lambda ops, call, a: ops.chmod(call, _CWD, a[0], a[1], 0),
    "fchmod": lambda ops, call, a: ops.chmod(call, a[0], None, a[1], 0),
    "fchmodat": lambda ops, call, a: ops.chmod(call, a[0], a[1], a[2], 0),
    "fchmodat2": lambda ops, call, a: ops.chmod(call, *a[:4]),
    "setxattr": lambda ops, call, a: ops.setxattr(call, _CWD, a[0], 0, *a[1:5]),
    "lsetxattr": lambda ops, call, a: ops.setxattr(call, _CWD, a[0], _AT_SYMLINK_NOFOLLOW, *a[1:5]),
    "fsetxattr": lambda ops, call, a: ops.setxattr(call, a[0], None, 0, *a[1:5]),
}
