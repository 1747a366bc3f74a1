/* The order of confinement, from a process in new namespaces to a sandbox's PID 1. */

#include "launcher.h"

#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>

static void hand_over(struct packet *ready, int fd, const char *what) {
    if (ready->count == MAX_FDS) fail(EMFILE, what, "too many descriptors for the daemon");
    ready->fds[ready->count++] = must(fd, what);
}

/* It lists the namespace of whoever opened it, so the daemon cannot open it for itself. */
static void hand_over_ipc_table(struct packet *ready, const char *path) {
    hand_over(ready, open(access(path, F_OK) ? "/dev/null" : path, O_RDONLY), path);
}

void restrict_to(int ruleset) { must(syscall(SYS_landlock_restrict_self, ruleset, 0), "landlock"); }

void apply_landlock(const struct spec *spec) {
    uint64_t settings[] = {spec->landlock_handled, spec->landlock_network, spec->landlock_scoped};
    int ruleset =
        must(syscall(SYS_landlock_create_ruleset, settings, sizeof settings, 0), "landlock");
    EACH(rule, spec->rules) {
        struct landlock_path_beneath_attr beneath = {rule->rights, open_path(rule->path)};
        must(beneath.parent_fd, rule->path);
        must(syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &beneath, 0),
             rule->path);
        close(beneath.parent_fd);
    }
    restrict_to(ruleset);
    close(ruleset);
}

void apply_limits(const struct spec *spec, const struct packet *request) {
    EACH(limit, spec->limits) must(setrlimit(limit->resource, &limit->value), "setrlimit");
    for (size_t index = FIRST_CGROUP; index < request->count; index++)
        must(write(request->fds[index], "0", 1), "joining the cgroup");
}

static int install(struct bytes program, int flags) {
    struct sock_fprog filter = {program.size / sizeof(struct sock_filter), (void *)program.data};
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
}

void add_filter(struct bytes program) { must(install(program, 0), "seccomp"); }

/* Returns the listener for refused syscalls, or -1 if there is none. They then still fail. */
int load_filter(struct bytes program, bool is_supervised) {
    int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER;
    /* A signal must not restart a syscall that the supervisor has begun to carry out. */
    if (is_supervised) flags |= SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    int listener = install(program, flags);
    if (listener >= 0 || errno != EBUSY) return must(listener, "seccomp");
    /* The machine has a listener of its own, as under WSL2. */
    add_filter(program);
    return -1;
}

/* Fills `ready` with the descriptors for the daemon. The tool will be this process's child. */
void confine(struct spec *spec, const struct packet *request, struct packet *ready) {
    int listeners[MAX_FDS];
    bool has_cgroup = request->count > FIRST_CGROUP;
    for (int number = 0; number < 3; number++)
        must(dup2(request->fds[STDIN + number], number), "dup2");
    become(spec->user);
    must(sethostname("sandbox", strlen("sandbox")), "sethostname");
    size_t listening = open_listeners(spec->ports.items, spec->ports.count, listeners);
    build_root(spec);

    ready->count = 0;
    hand_over(ready, syscall(SYS_pidfd_open, 1, 0), "pidfd_open");
    if (!has_cgroup) {
        hand_over_ipc_table(ready, "/proc/sysvipc/shm");
        hand_over_ipc_table(ready, "/proc/sysvipc/msg");
        hand_over_ipc_table(ready, "/proc/sysvipc/sem");
    }
    hand_over(ready, open_path("/scratch"), "/scratch");
    hand_over(ready, open_path("/proc"), "/proc");
    if (spec->is_supervised) {
        hand_over(ready, open_path("/"), "/");
        hand_over(ready, open("/proc/self/ns/mnt", O_RDONLY), "the mount namespace");
    }
    for (size_t index = 0; index < listening; index++) hand_over(ready, listeners[index], "listen");

    /* This holds even where a profile allows the syscalls. */
    if (!write_file("/proc/sys/user/max_user_namespaces", "0"))
        must(-1, "/proc/sys/user/max_user_namespaces");
    drop_privileges();
    if (spec->landlock_handled) apply_landlock(spec);
    apply_limits(spec, request); /* late, so that the tool is not billed for the building */
    int listener = load_filter(spec->filter, spec->is_supervised);
    if (listener >= 0) hand_over(ready, listener, "seccomp");
}
