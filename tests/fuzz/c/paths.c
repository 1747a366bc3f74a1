/* The tracer finds the file that the kernel finds with the same directory as its root. */

#include "fuzz.h"

#include <linux/openat2.h>

#include "launcher/src/tracer/paths.c"

const struct spec *plan;
const char *root;
bool is_own(pid_t id) { return id == getpid(); }

/* Its bind shows /b where it is anyway. */
static void make_tree(void) {
    static struct bind bind = {.target = "/b", .origin = HOST};
    static struct spec spec = {.binds = {1, &bind}};
    if (plan) return;
    plan = &spec;
    root = enter_directory();
    asprintf(&bind.source, "%s/b", root);
    assert(!mkdir("b", 0700) && !mkdir("d", 0700));
    close(creat("f", 0700)), close(creat("d/f", 0700)), close(creat("b/f", 0700));
}

static ino_t inode_of(int fd) {
    struct stat found = {0};
    if (fd >= 0) fstat(fd, &found), close(fd);
    return found.st_ino;
}

/* A path and the destinations of two links. A first byte of 1 means not to follow the last. */
TARGET {
    static struct place place;
    make_tree();
    char *path = copy_of(data, size, 3), *one = path + strlen(path) + 1;
    bool follow = *path != 1;
    if (strlen(path += !follow) >= PATH_MAX || memmem(data, size, root, strlen(root))) return 0;
    unlink("d/one"), unlink("b/two");
    symlink(one, "d/one"), symlink(one + strlen(one) + 1, "b/two");
    bool is_found = resolve(getpid(), AT_FDCWD, path, follow ? FOLLOW : KEEP, &place);
    /* The machine's /proc is shown, and a path may not fit once the root is before it. */
    if (memmem(data, size, "proc", 4) || size > PATH_MAX / 2) return 0;

    struct open_how how = {O_PATH | (follow ? 0 : O_NOFOLLOW), 0, RESOLVE_IN_ROOT};
    int expected;
    do expected = syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
    while (expected < 0 && errno == EAGAIN);
    if (!is_found && expected >= 0 && strlen(one) + strlen(one + strlen(one) + 1) > 64)
        return close(expected), 0; /* nor once its links are spelt out */
    assert(inode_of(expected) == inode_of(is_found ? open(place.real, how.flags) : -1));
    if (is_found && expected >= 0) assert(to_virtual(place.real) && *place.real == '/');
    return 0;
}
