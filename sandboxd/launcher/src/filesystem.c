/* Builds the sandbox's root: an empty tmpfs, with the spec's bind mounts on it. */

#include "launcher.h"

#include <linux/mount.h>
#include <linux/openat2.h>
#include <sys/statvfs.h>

/* Where the change sets are, for as long as overlays are being mounted. */
#define LAYERS "/.layers"

enum { INERT = MS_NOSUID | MS_NODEV, RECURSIVE = 0x8000, DETACH = 2, RELATIME = 0x1000 };

static int mount_new(const char *type, const char *target, unsigned long flags,
                     const char *options) {
    return syscall(SYS_mount, type, target, type, flags, options);
}

/* Also makes the mount private, so that nothing mounted on it shows anywhere else. */
static int set_attributes(int tree, uint64_t attributes, int flags, int idmap) {
    struct mount_attr settings = {attributes, 0, MS_PRIVATE, idmap};
    return syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH | flags, &settings, sizeof settings);
}

/* The new root is the working directory until the pivot. */
static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }

/* Follows no link. A link at the very end is opened itself. */
int open_path(const char *path) {
    struct open_how how = {O_PATH | O_NOFOLLOW | O_CLOEXEC, 0, RESOLVE_NO_SYMLINKS};
    return syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
}

/* ESTALE has the daemon plan again. */
static int open_planned(const char *path, const struct bind *bind, bool check) {
    struct stat found;
    const char *name = *path == '/' ? path : bind->target;
    int fd = open_path(path);
    if (fd < 0)
        fail(errno == ENOENT || errno == ELOOP ? ESTALE : EOPNOTSUPP, name, strerror(errno));
    if (check && bind->has_identity) {
        must(fstat(fd, &found), name);
        if (found.st_dev != bind->device || found.st_ino != bind->inode)
            fail(ESTALE, name, "replaced while the sandbox was built");
    }
    return fd;
}

/* A detached copy of what `path` leads to, with the mounts beneath it. */
static void copy_tree(const char *path, struct bind *bind, bool check) {
    int fd = open_planned(path, bind, check);
    int flags = OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_EMPTY_PATH | RECURSIVE;
    bind->tree = must(syscall(SYS_open_tree, fd, "", flags), "open_tree");
    must(set_attributes(bind->tree, bind->attributes, RECURSIVE, 0), "mount_setattr");
    close(fd);
}

void copy_host_trees(struct spec *spec) {
    EACH(bind, spec->binds) {
        if (bind->origin != HOST) continue;
        copy_tree(bind->source, bind, true);
        if (!bind->has_owner ||
            !set_attributes(bind->tree, MOUNT_ATTR_IDMAP, RECURSIVE, bind->idmap))
            continue;
        /* Unmapped, the tool reads what anyone may. Its writes would belong to the wrong user. */
        if (*bind->overlay || !(bind->attributes & MOUNT_ATTR_RDONLY))
            fail(EOPNOTSUPP, bind->source,
                 "a root daemon needs idmapped mounts to grant writes, and these files have none; "
                 "move them to ext4, XFS or btrfs, or run the daemon as a plain user");
    }
}

void make_mount_points(const struct spec *spec) {
    EACH(directory, spec->directories) must(mkdir(inside(*directory), 0755), *directory);
    EACH(file, spec->files) {
        int fd =
            must(open(inside(file->path), O_WRONLY | O_CREAT | O_EXCL, file->mode), file->path);
        if (file->content.size &&
            write(fd, file->content.data, file->content.size) < (ssize_t)file->content.size)
            fail(EIO, file->path, "it could not be written whole");
        close(fd);
    }
    /* Last, so that nothing above can lead through one. */
    EACH(link, spec->links) must(symlink(link->destination, inside(link->path)), link->path);
}

static void attach(const struct bind *bind) {
    /* A mask must land on the very file that the daemon meant to hide. */
    int target = open_planned(inside(bind->target), bind, bind->origin == BLANK);
    int flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH;
    must(syscall(SYS_move_mount, bind->tree, "", target, "", flags), "move_mount");
    close(target);
    close(bind->tree);
}

static void mount_overlay(const struct bind *bind) {
    char tree[32], options[strlen(bind->overlay) + sizeof tree], cause[256];
    int fd = open_planned(inside(bind->target), bind, true);
    snprintf(tree, sizeof tree, "/proc/self/fd/%d", fd); /* a name that needs no escaping */
    snprintf(options, sizeof options, "%s%s", bind->overlay, tree);
    if (mount_new("overlay", tree, INERT, options)) {
        if (errno == ENOENT) fail(ESTALE, bind->source, "removed while the sandbox was built");
        snprintf(
            cause, sizeof cause,
            "cannot be overlaid; sandboxd's state must be on a local file system with xattrs (%s)",
            strerror(errno));
        fail(EOPNOTSUPP, bind->source, cause);
    }
    close(fd);
}

/* The kernel gives a new /proc only to one who can still see the old, and with its atime flags. */
static void mount_proc(void) {
    struct statvfs old;
    must(statvfs("/proc", &old), "/proc");
    unsigned long atime = old.f_flag & (MS_NOATIME | MS_NODIRATIME);
    if (!(old.f_flag & (MS_NOATIME | RELATIME))) atime |= MS_STRICTATIME;
    must(mount_new("proc", "proc", INERT | MS_NOEXEC | atime, NULL), "mount proc");
}

/* The old root ends up on top of the new one, from where it is detached. */
static void pivot(void) {
    must(syscall(SYS_pivot_root, ".", "."), "pivot_root");
    must(syscall(SYS_umount2, ".", DETACH), "umount");
    must(chdir("/"), "/");
    must(set_attributes(AT_FDCWD, MOUNT_ATTR_RDONLY, 0, 0), "mount_setattr");
}

void build_root(struct spec *spec) {
    must(mount_new(NULL, "/", MS_REC | MS_PRIVATE, NULL), "mount /");
    /* Any directory that every machine has will do: the machine's trees are already copied. */
    must(mount_new("tmpfs", "/dev", INERT, spec->tmpfs_options), "mount tmpfs");
    must(chdir("/dev"), "/dev");
    /* Before any bind is attached, so that no name is ever made in one of the machine's
     * directories. */
    make_mount_points(spec);
    EACH(bind, spec->binds)
        if (bind->origin == BLANK) copy_tree(inside(bind->target), bind, false);
    EACH(bind, spec->binds) {
        if (bind->origin == SAME) copy_tree(inside(bind->target), bind, true);
        attach(bind);
        if (*bind->overlay) mount_overlay(bind);
    }
    if (spec->binds.count && !strcmp(spec->binds.items->target, LAYERS)) {
        must(syscall(SYS_umount2, inside(LAYERS), DETACH), "umount");
        must(rmdir(inside(LAYERS)), LAYERS);
    }
    mount_proc();
    must(mount_new("devpts", "dev/pts", MS_NOSUID | MS_NOEXEC, "ptmxmode=0666,max=64"),
         "mount devpts");
    pivot();
}
