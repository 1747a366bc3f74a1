/* Makes and removes files, and sets their modes, where the supervisor has found nothing to guard.
 *
 * Unpacking an archive is little else, and Python would take several times as long as the kernel.
 * Anything in doubt goes back to Python untouched. See shortcut.py.
 */

#define _GNU_SOURCE
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { MAX_DIRECTORIES = 256, MAX_THREADS = 64, MAX_PATH = 512, IDLE_MILLISECONDS = 20 };

/* In the order of shortcut.py. An odd one takes a directory's descriptor first. */
enum kind { OPEN, OPENAT, MKDIR, MKDIRAT, UNLINK, UNLINKAT, CHMOD, FCHMODAT, FCHMOD, KINDS };

struct settings {
    int listener, control, root, lock;
    int numbers[KINDS];    /* of the syscalls, or -1 */
    int may_remove;        /* nothing is held, and the kernel keeps mount points in place */
    const char *fragments; /* each ended by NUL, and the list by another */
};

static char directories[MAX_DIRECTORIES][2 * MAX_PATH]; /* a ring */
static size_t directory_count;
static double directories_expire;
static struct {
    unsigned id;
    double expires; /* until then, its umask is taken to be ours */
} threads[MAX_THREADS];
/* O_PATH descriptors of /proc/THREAD/fd/AT or /proc/THREAD/cwd. */
static struct link {
    unsigned thread; /* 0 if there is none */
    int at, fd;
} links[MAX_THREADS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void close_link(struct link *link) {
    if (link->thread) close(link->fd);
    link->thread = 0;
}

void forget(void) {
    directory_count = 0;
    memset(threads, 0, sizeof threads);
    for (size_t index = 0; index < MAX_THREADS; index++) close_link(&links[index]);
}

static bool is_known(const char *path, size_t length) {
    for (size_t age = 1; age <= directory_count && age <= MAX_DIRECTORIES; age++) {
        const char *known = directories[(directory_count - age) % MAX_DIRECTORIES];
        if (!strncmp(known, path, length) && !known[length]) return true;
    }
    return false;
}

void allow_directory(const char *path, double expires) {
    if (expires != directories_expire) directory_count = 0;
    directories_expire = expires;
    if (strlen(path) < sizeof *directories && !is_known(path, strlen(path)))
        strcpy(directories[directory_count++ % MAX_DIRECTORIES], path);
}

void allow_thread(unsigned id, double expires) {
    threads[id % MAX_THREADS].id = id;
    threads[id % MAX_THREADS].expires = expires;
}

/* `names` is "/name" or "/name/name". Only Python knows how other characters fold. */
static bool are_usual(const char *names, const char *fragments) {
    char folded[2 * MAX_PATH + 1], *end = folded;
    for (; *names; names++) {
        if (!isascii(*names)) return false;
        *end++ = *names >= 'A' && *names <= 'Z' ? *names - 'A' + 'a' : *names;
    }
    strcpy(end, "/");
    for (; *fragments; fragments += strlen(fragments) + 1)
        if (strstr(folded, fragments)) return false;
    return true;
}

/* Whether the thread still waits, so that what was read under its id was not another's. */
static bool is_waiting(int listener, const struct seccomp_notif *call) {
    return !ioctl(listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->id);
}

/* The working directory is the machine's /proc. An open link there belongs to one thread for good,
 * and can be read only while that lives, so a success says as much as `is_waiting`. */
static ssize_t read_directory(int listener, const struct seccomp_notif *call, int at, char *path) {
    struct link *link = &links[call->pid % MAX_THREADS];
    bool is_own = link->thread == call->pid && link->at == at;
    if (!is_own) {
        char name[48];
        snprintf(name, sizeof name, at == AT_FDCWD ? "%u/cwd" : "%u/fd/%d", call->pid, at);
        close_link(link);
        int fd = open(name, O_PATH | O_NOFOLLOW);
        if (fd < 0) return -1;
        *link = (struct link){call->pid, at, fd};
        is_own = is_waiting(listener, call);
    }
    ssize_t size = is_own ? readlinkat(link->fd, "", path, MAX_PATH - 1) : -1;
    if (size < 0) close_link(link);
    return size;
}

/* The file that `fchmod` names, and where. Its link has no mode if it was opened with O_PATH. */
static bool read_descriptor(int listener, const struct seccomp_notif *call, char *path,
                            struct stat *file) {
    char name[48];
    struct stat info;
    snprintf(name, sizeof name, "%u/fd/%d", call->pid, (int)call->data.args[0]);
    ssize_t size = readlink(name, path, MAX_PATH - 1);
    if (size <= 0 || size == MAX_PATH - 1 || lstat(name, &info) || stat(name, file)) return false;
    path[size] = '\0';
    bool is_named = *path == '/' && !strstr(path, " (deleted)");
    return is_named && info.st_mode & (S_IRUSR | S_IWUSR) && is_waiting(listener, call);
}

/* Absolute, but otherwise as the tool spelt it. */
static bool read_path(int listener, const struct seccomp_notif *call, bool has_at, char *path) {
    char given[MAX_PATH];
    struct iovec ours = {given, MAX_PATH}, theirs = {(void *)call->data.args[has_at], MAX_PATH};
    ssize_t size = process_vm_readv(call->pid, &ours, 1, &theirs, 1, 0);
    if (size <= 0 || !memchr(given, '\0', size)) return false;
    if (*given == '/') {
        strcpy(path, given);
        return is_waiting(listener, call);
    }
    size = read_directory(listener, call, has_at ? (int)call->data.args[0] : AT_FDCWD, path);
    if (size <= 0 || size == MAX_PATH - 1) return false;
    path[size] = '/';
    strcpy(path + size + 1, strncmp(given, "./", 2) ? given : given + 2);
    return *path == '/';
}

static int open_beneath(int root, const char *path, int flags, mode_t mode) {
    struct open_how how = {flags, mode, RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS};
    return syscall(SYS_openat2, root, path, &how, sizeof how);
}

static void reply(int listener, __u64 cookie, int error) {
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){cookie, 0, -error, 0});
}

static void send_descriptor(int listener, __u64 cookie, int fd, int flags) {
    struct seccomp_notif_addfd added = {cookie, SECCOMP_ADDFD_FLAG_SEND, fd, 0, flags & O_CLOEXEC};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &added) < 0) reply(listener, cookie, errno);
}

/* If a signal interrupted that ioctl, the tool's syscall would return 0, as if that were its file.
 */
static sigset_t block_signals(void) {
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    return before;
}

void reply_with(int listener, __u64 cookie, int fd, int flags) {
    sigset_t before = block_signals();
    send_descriptor(listener, cookie, fd, flags);
    sigprocmask(SIG_SETMASK, &before, NULL);
}

static int open_parent(int root, char *path, char *name) {
    *name = '\0';
    int parent = open_beneath(root, path, O_PATH | O_DIRECTORY, 0);
    *name = '/';
    return parent;
}

/* These return whether they have answered. `name` is the last slash of `path`. */

static bool make_file(const struct settings *with, __u64 cookie, char *path, int flags, int mode) {
    int file = open_beneath(with->root, path, flags | O_EXCL, mode & 07777);
    if (file < 0) return false;
    send_descriptor(with->listener, cookie, file, flags);
    close(file);
    return true;
}

static bool make_directory(const struct settings *with, __u64 cookie, char *path, char *name,
                           int mode) {
    int parent = open_parent(with->root, path, name);
    if (parent < 0) return false;
    int error = mkdirat(parent, name + 1, mode & 07777) ? errno : 0;
    close(parent);
    if (error && error != EEXIST) return false;
    if (!error) allow_directory(path, directories_expire);
    reply(with->listener, cookie, error);
    return true;
}

/* tar makes a directory only after a file in it has failed. One that exists and is not known may
 * be anything, such as a repository's hooks. */
static bool lack_parent(const struct settings *with, __u64 cookie, char *path, char *name) {
    int parent = open_parent(with->root, path, name);
    if (parent >= 0) close(parent);
    if (parent >= 0 || errno != ENOENT) return false;
    reply(with->listener, cookie, ENOENT);
    return true;
}

static bool remove_name(const struct settings *with, __u64 cookie, char *path, char *name,
                        int flags) {
    int parent = open_parent(with->root, path, name);
    if (parent < 0) return false;
    bool is_done = !unlinkat(parent, name + 1, flags);
    close(parent);
    if (is_done) reply(with->listener, cookie, 0);
    return is_done;
}

/* A file with a second name may be one of the user's cache, which Python copies first.
 * `opened` is the file that is meant, if a descriptor named it: another may have its path by now.
 */
static bool set_mode(const struct settings *with, __u64 cookie, char *path, int mode,
                     const struct stat *opened) {
    char link[32];
    struct stat info;
    int file = open_beneath(with->root, path, O_PATH, 0);
    if (file < 0) return false;
    snprintf(link, sizeof link, "self/fd/%d", file);
    bool is_own = !fstat(file, &info) && (S_ISDIR(info.st_mode) || info.st_nlink == 1);
    if (is_own && opened) is_own = info.st_dev == opened->st_dev && info.st_ino == opened->st_ino;
    bool is_done = is_own && !chmod(link, mode & 07777);
    close(file);
    if (is_done) reply(with->listener, cookie, 0);
    return is_done;
}

/* `rest` are the arguments after the path. */
static bool carry_out(const struct settings *with, __u64 cookie, enum kind kind, char *path,
                      const __u64 *rest, const struct stat *opened) {
    char *name = strrchr(path, '/'), *known = name;
    while (known && !is_known(path, known - path)) known = memrchr(path, '/', known - path);
    if (!known || !are_usual(known, with->fragments)) return false;
    if (known != name) return kind <= MKDIRAT && lack_parent(with, cookie, path, name);
    switch (kind) {
        case OPEN:
        case OPENAT:
            return make_file(with, cookie, path, rest[0] & INT_MAX, rest[1]);
        case MKDIR:
        case MKDIRAT:
            return make_directory(with, cookie, path, name, rest[0]);
        case UNLINK:
            return remove_name(with, cookie, path, name, 0);
        case UNLINKAT:
            return remove_name(with, cookie, path, name, rest[0]);
        default:
            return set_mode(with, cookie, path, rest[0], kind == FCHMOD ? opened : NULL);
    }
}

static bool answer(const struct settings *with, const struct seccomp_notif *call) {
    enum kind kind = OPEN;
    while (kind < KINDS && with->numbers[kind] != call->data.nr) kind++;
    double began = now();
    if (kind == KINDS || call->data.nr < 0 || began > directories_expire) return false;

    bool has_at = kind % 2;
    const __u64 *rest = call->data.args + has_at + 1;
    size_t slot = call->pid % MAX_THREADS;
    bool has_umask = threads[slot].id == call->pid && began < threads[slot].expires;
    if (kind <= OPENAT && (rest[0] & (O_CREAT | O_PATH | O_DIRECTORY)) != O_CREAT) return false;
    if (kind <= MKDIRAT ? !has_umask : kind <= UNLINKAT && !with->may_remove) return false;

    char path[2 * MAX_PATH];
    struct stat opened;
    if (kind == FCHMOD ? !read_descriptor(with->listener, call, path, &opened)
                       : !read_path(with->listener, call, has_at, path))
        return false;
    /* For this call alone: flock lets no one have it exclusively while shared holders overlap. */
    if (flock(with->lock, LOCK_SH | LOCK_NB)) return false;
    bool is_answered = carry_out(with, call->id, kind, path, rest, &opened);
    flock(with->lock, LOCK_UN);
    return is_answered;
}

/* Returns true with a call that Python must answer, and false if there is none for now. */
bool serve(const struct settings *with, struct seccomp_notif *call) {
    struct pollfd events[] = {{with->listener, POLLIN, 0}, {with->control, POLLIN, 0}};
    sigset_t before = block_signals();
    bool is_left = false;
    while (!is_left && poll(events, 2, IDLE_MILLISECONDS) == 1 && events[0].revents == POLLIN) {
        memset(call, 0, sizeof *call);
        if (ioctl(with->listener, SECCOMP_IOCTL_NOTIF_RECV, call)) break;
        is_left = !answer(with, call);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    return is_left;
}
