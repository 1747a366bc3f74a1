/* Who the tool is: user namespaces and capabilities. */

#include "launcher.h"

#include <linux/capability.h>

bool write_file(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0) return false;
    int code = write(fd, text, strlen(text)) < 0 ? errno : 0;
    close(fd);
    return !(errno = code);
}

static bool write_proc(const char *process, const char *name, const char *text) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%s/%s", process, name);
    return write_file(path, text);
}

bool map_user(const char *process, struct ids user) {
    char uids[32], gids[32];
    snprintf(uids, sizeof uids, "%u %u 1", user.uid, user.host_uid);
    snprintf(gids, sizeof gids, "%u %u 1", user.gid, user.host_gid);
    return write_proc(process, "setgroups", "deny") && write_proc(process, "uid_map", uids) &&
           write_proc(process, "gid_map", gids);
}

static int new_user_namespace(struct ids mapping) {
    char process[16], path[64];
    pid_t holder = clone_process(CLONE_NEWUSER);
    if (holder < 0) return -1;
    if (holder == 0) {
        prctl(PR_SET_PDEATHSIG, (long)SIGKILL, 0L, 0L, 0L);
        close_all_but(0, -1, -1);
        _exit(sleep(60));
    }
    snprintf(process, sizeof process, "%d", holder);
    snprintf(path, sizeof path, "/proc/%d/ns/user", holder);
    int namespace = map_user(process, mapping) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    kill(holder, SIGKILL);
    return namespace;
}

/* A user namespace that, set on a mount, makes the owner's files the tool's. Or else -1. */
int open_idmap(unsigned owner_uid, unsigned owner_gid, unsigned host_uid, unsigned host_gid) {
    static struct {
        struct ids mapping;
        int fd;
    } known[256];
    static size_t count;
    struct ids mapping = {owner_uid, owner_gid, host_uid, host_gid};
    for (size_t index = 0; index < count; index++)
        if (!memcmp(&known[index].mapping, &mapping, sizeof mapping)) return known[index].fd;
    int fd = count < sizeof known / sizeof *known ? new_user_namespace(mapping) : -1;
    if (fd >= 0) known[count].mapping = mapping, known[count++].fd = fd;
    return fd;
}

/* Capabilities stay, since the namespace has no root whose leaving would clear them. */
void become(struct ids user) {
    must(syscall(SYS_setresgid, user.gid, user.gid, user.gid), "setresgid");
    must(syscall(SYS_setresuid, user.uid, user.uid, user.uid), "setresuid");
}

/* With no new privileges, not even uid 0 gets them back from an exec. */
void drop_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    must(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L), "no_new_privs");
    must(syscall(SYS_capset, &header, none), "capset");
}

void drop_privileges(void) {
    for (long capability = 0; !prctl(PR_CAPBSET_DROP, capability, 0L, 0L, 0L);) capability++;
    if (errno != EINVAL) must(-1, "dropping capabilities"); /* past the last one */
    drop_capabilities();
    /* Closes PID 1's memory and descriptors to the tool. */
    must(prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L), "prctl");
}
