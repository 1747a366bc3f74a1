/* The launcher's loop: for each spec, one clone into new namespaces. */

#include "launcher.h"

#include <sys/mman.h>

enum {
    NAMESPACES = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC |
        CLONE_NEWUTS | CLONE_NEWCGROUP,
};

/* Like fork, which a profile may deny. */
pid_t clone_process(unsigned long flags) { return syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0); }

/* Only the machine's root can idmap a mount, or map another user. It does both in a process of
 * its own, which a failure may end. Returns only in the sandbox. */
static void enter_as_another_user(struct spec *spec) {
    int mapped[2];
    char process[16], byte;
    must(syscall(SYS_setgroups, 0, NULL), "setgroups");
    copy_host_trees(spec);
    must(pipe(mapped), "pipe");
    pid_t init = must(clone_process(NAMESPACES | CLONE_PARENT), "clone");
    if (init) {
        snprintf(process, sizeof process, "%d", init);
        must(map_user(process, spec->user) ? write(mapped[1], "!", 1) : -1, "mapping the user");
        _exit(0);
    }
    close(mapped[1]);
    if (read(mapped[0], &byte, 1) != 1) _exit(1);
}

/* Like fork. The child is in new namespaces, and has its copies of the machine's trees. */
static pid_t clone_sandbox(struct spec *spec) {
    struct ids user = spec->user;
    bool is_root = user.host_uid != geteuid();
    EACH(bind, spec->binds) {
        if (bind->has_owner)
            bind->idmap =
                open_idmap(bind->owner_uid, bind->owner_gid, user.host_uid, user.host_gid);
    }
    pid_t child = clone_process(is_root ? 0 : NAMESPACES);
    if (child) return child;
    if (is_root) {
        enter_as_another_user(spec);
    } else {
        must(map_user("self", user) ? 0 : -1, "mapping the user");
        copy_host_trees(spec); /* without privileges, only from inside the new mount namespace */
    }
    return 0;
}

/* The tool's process is forked ahead, so that no call waits for that. */
static _Noreturn void park(struct spec *spec, const struct packet *request) {
    struct packet ready;
    struct rusage own;
    int start = request->fds[START];
    signal(SIGCHLD, SIG_DFL);
    block_signals(true);
    confine(spec, request, &ready);
    must(getrusage(RUSAGE_SELF, &own), "getrusage");
    snprintf(ready.text, MAX_PACKET, "ready %zu %ld", spec->ports.count, own.ru_maxrss);
    tell(control, ready.text, ready.fds, ready.count);
    close_all_but(3, control, start);
    pid_t tool = must(clone_process(0), "fork");
    if (tool) supervise(tool, &pid_1);
    must(setsid(), "setsid");
    run_tool(start);
}

/* Exits with the daemon. */
_Noreturn void serve(int daemon) {
    signal(SIGCHLD, SIG_IGN); /* the kernel reaps ended sandboxes */
    for (struct packet request;; close_fds(&request)) {
        receive(daemon, &request, 0);
        if (request.count < FIRST_CGROUP) _exit(0);
        control = request.fds[CONTROL];
        struct bytes payload = map_payload(&request);
        struct spec spec = decode_spec(payload);
        pid_t child = clone_sandbox(&spec);
        if (child == 0) park(&spec, &request);
        if (child < 0) tell_error(errno, "clone", strerror(errno));
        free_spec(&spec);
        munmap(payload.data, payload.size);
    }
}
