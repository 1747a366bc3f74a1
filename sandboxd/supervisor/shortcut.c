/* Makes new files and directories where the supervisor has already found nothing to guard.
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

struct settings {
    int listener, control, root, lock;
    int open, openat, mkdir, mkdirat; /* syscall numbers, or -1 */
    const char *fragments;            /* each ended by NUL, and the list by another */
};

static char directories[MAX_DIRECTORIES][2 * MAX_PATH]; /* a ring */
static size_t directory_count;
static double directories_expire;
static struct {
    unsigned id;
    double expires; /* until then, its umask is taken to be ours */
} threads[MAX_THREADS];

void forget(void) {
    directory_count = 0;
    memset(threads, 0, sizeof threads);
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

/* Absolute, but otherwise as the tool spelt it. The working directory is the machine's /proc. */
static bool read_path(const struct seccomp_notif *call, int at, __u64 address, char *path) {
    char given[MAX_PATH], link[48], *name = given;
    struct iovec ours = {given, sizeof given}, theirs = {(void *)address, sizeof given};
    ssize_t size = process_vm_readv(call->pid, &ours, 1, &theirs, 1, 0), base = 0;
    if (size <= 0 || !memchr(given, '\0', size)) return false;
    if (*name != '/') {
        snprintf(link, sizeof link, at == AT_FDCWD ? "%u/cwd" : "%u/fd/%d", call->pid, at);
        if ((base = readlink(link, path, MAX_PATH - 1)) <= 0 || base == MAX_PATH - 1) return false;
        path[base++] = '/';
        if (!strncmp(name, "./", 2)) name += 2;
    }
    strcpy(path + base, name);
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

/* Returns whether it has answered. `flags` is -1 for a directory. */
static bool create(const struct settings *with, __u64 cookie, char *path, int flags, mode_t mode) {
    char *name = strrchr(path, '/'), *known = name;
    while (known && !is_known(path, known - path)) known = memrchr(path, '/', known - path);
    if (!known || !are_usual(known, with->fragments)) return false;
    if (known == name && flags >= 0) {
        int file = open_beneath(with->root, path, flags | O_EXCL, mode);
        if (file < 0) return false;
        send_descriptor(with->listener, cookie, file, flags);
        close(file);
        return true;
    }
    *name = '\0';
    int parent = open_beneath(with->root, path, O_PATH | O_DIRECTORY, 0);
    *name = '/';
    /* A directory that exists and is not known may be anything, such as a repository's hooks. */
    int error = parent < 0                        ? errno
                : known != name                   ? EPERM
                : mkdirat(parent, name + 1, mode) ? errno
                                                  : 0;
    if (parent >= 0) close(parent);
    if (error && error != ENOENT && error != EEXIST) return false;
    if (!error) allow_directory(path, directories_expire);
    reply(with->listener, cookie, error);
    return true;
}

static bool answer(const struct settings *with, const struct seccomp_notif *call) {
    struct timespec time;
    char path[2 * MAX_PATH];
    int number = call->data.nr;
    bool is_file = number == with->open || number == with->openat;
    bool has_at = number == with->openat || number == with->mkdirat;
    if (number < 0 || !(is_file || has_at || number == with->mkdir)) return false;
    const __u64 *arguments = call->data.args + has_at;
    int flags = is_file ? arguments[1] & INT_MAX : -1;
    if (is_file && (flags & (O_CREAT | O_PATH | O_DIRECTORY)) != O_CREAT) return false;

    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = time.tv_sec + time.tv_nsec / 1e9;
    if (threads[call->pid % MAX_THREADS].id != call->pid) return false;
    if (now > threads[call->pid % MAX_THREADS].expires || now > directories_expire) return false;
    if (!read_path(call, has_at ? (int)call->data.args[0] : AT_FDCWD, arguments[0], path))
        return false;
    /* The thread still waits, so what was read was not another's. */
    if (ioctl(with->listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->id)) return false;
    if (flock(with->lock, LOCK_SH | LOCK_NB)) return false;
    bool is_answered = create(with, call->id, path, flags, arguments[1 + is_file] & 07777);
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
