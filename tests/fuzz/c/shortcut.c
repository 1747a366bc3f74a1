/* The supervisor's shortcut changes only usual names, and only beneath the directory it was given. */

#include "fuzz.h"

#include <ftw.h>
#include <sys/ioctl.h>

#define ioctl(...) 0
#include "supervisor/shortcut.c"

static int check_and_remove(const char *path, const struct stat *info, int kind, struct FTW *at) {
    if (at->level == 0 || !strcmp(path, "./known")) return 0;
    assert(!strncmp(path, "./known/", 8) && !strstr(path + 1, "/."));
    assert(strlen(path) < 4 || strcasecmp(path + strlen(path) - 4, ".pem"));
    return remove(path);
}

/* Each call is a byte (2 for an absolute path; the rest choose the syscall) and a path. */
TARGET {
    static struct settings with = {.numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8}, .may_remove = true};
    static char *top, known[PATH_MAX];
    if (!top) {
        top = enter_directory();
        snprintf(known, sizeof known, "%s/known", top);
        mkdir(known, 0700);
        with.root = open("/", O_PATH), with.lock = open(".", O_RDONLY);
        with.fragments = "/.\0//\0.pem/\0";
    }
    int directory = open(known, O_PATH);
    forget();
    allow_directory(known, 1e18);
    allow_thread(getpid(), 1e18);
    assert(!chdir("/proc"));
    char *calls = copy_of(data, size, 2), path[2 * PATH_MAX];
    for (char *at = calls; at < calls + size; at += strlen(at + 1) + 2) {
        bool is_absolute = *at & 2 || at[1] == '/'; /* never a path of the machine's */
        snprintf(path, sizeof path, "%s%s%s", is_absolute ? known : "", is_absolute ? "/" : "", at + 1);
        int choice = (*at & 1) | (*at >> 1 & 2);
        int kinds[] = {OPENAT, MKDIRAT, UNLINKAT, FCHMODAT};
        int thirds[] = {O_CREAT | O_WRONLY, 0700, *at & 8 ? AT_REMOVEDIR : 0, 0750};
        struct seccomp_notif call = {.pid = getpid(), .data.nr = kinds[choice]};
        __u64 arguments[] = {directory, (uintptr_t)path, thirds[choice], 0600};
        memcpy(call.data.args, arguments, sizeof arguments);
        bool by_descriptor = call.data.nr == FCHMODAT && *at & 8;
        int file = by_descriptor ? open_beneath(directory, at + 1, O_RDONLY, 0) : -1;
        if (by_descriptor) call.data = (struct seccomp_data){.nr = FCHMOD, .args = {file, 0751}};
        if (answer(&with, &call) && by_descriptor) {
            struct stat info;
            assert(!fstat(file, &info) && (info.st_mode & 0777) == 0751);
        }
        close(file);
    }
    struct stat info;
    assert(!fstat(directory, &info) && info.st_nlink && (info.st_mode & 0777) == 0700);
    close(directory);
    assert(!chdir(top) && !nftw(".", check_and_remove, 16, FTW_DEPTH | FTW_PHYS));
    return 0;
}
