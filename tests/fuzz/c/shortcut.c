/* The supervisor's shortcut makes only usual names, and only beneath the directory it was given. */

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

/* Each call is a byte (1 for mkdir, 2 for an absolute path) and a path. */
TARGET {
    static struct settings with = {.open = 1, .openat = 2, .mkdir = 3, .mkdirat = 4};
    static char *top, known[PATH_MAX];
    if (!top) {
        top = enter_directory();
        snprintf(known, sizeof known, "%s/known", top);
        mkdir(known, 0700);
        with.root = open("/", O_PATH), with.lock = open(".", O_RDONLY);
        with.fragments = "/.\0.pem/\0";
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
        struct seccomp_notif call = {.pid = getpid(), .data.nr = *at & 1 ? with.mkdirat : with.openat};
        __u64 arguments[] = {directory, (uintptr_t)path, *at & 1 ? 0700 : O_CREAT | O_WRONLY, 0600};
        memcpy(call.data.args, arguments, sizeof arguments);
        answer(&with, &call);
    }
    close(directory);
    assert(!chdir(top) && !nftw(".", check_and_remove, 16, FTW_DEPTH | FTW_PHYS));
    return 0;
}
