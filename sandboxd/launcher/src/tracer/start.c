/* The order of confinement without namespaces. This process becomes the tracer. */

#include "tracer.h"

enum {
    OPTIONS = PTRACE_O_EXITKILL | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE |
        PTRACE_O_TRACEEXEC | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD,
    TRACERS_RULES = 2, /* the last of the spec's, for /proc and for its links to it */
};

const struct spec *plan;
const char *root;

static _Noreturn void become_tool(struct spec *spec, const struct packet *request, int traced) {
    char byte;
    int fds[] = {must(syscall(SYS_pidfd_open, getppid(), 0), "pidfd_open"), -1};
    if (read(traced, &byte, 1) != 1) _exit(1);
    must(setsid(), "setsid");
    for (int number = 0; number < 3; number++)
        must(dup2(request->fds[STDIN + number], number), "dup2");
    spec->rules.count -= TRACERS_RULES;
    apply_landlock(spec);
    add_filter(spec->second_filter);
    fds[1] = load_filter(spec->filter, true);
    tell(control, "ready", fds, fds[1] < 0 ? 1 : 2);
    close_all_but(3, control, request->fds[START]);
    run_tool(request->fds[START]);
}

/* One request comes on standard input, as for the launcher. `directory` is new and empty. */
_Noreturn void start_traced(const char *directory) {
    static struct packet request;
    static struct spec spec;
    char self[32];
    int traced[2];
    receive(0, &request, 0);
    if (request.count < FIRST_CGROUP) _exit(1);
    control = request.fds[CONTROL];
    spec = decode_spec(map_payload(&request));
    plan = &spec;
    must(chdir(root = directory), directory);
    make_mount_points(&spec);
    snprintf(self, sizeof self, "/proc/%d", getpid());
    must(symlink(self, "proc/1"), "proc/1");

    /* The tracer reads what a tool wrote, so it has little more rights than the tool. */
    must(prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L), "prctl");
    drop_capabilities();
    apply_landlock(&spec);
    apply_limits(&spec, &request);
    block_signals(true);
    must(pipe(traced), "pipe");
    pid_t tool = must(clone_process(0), "fork");
    if (tool == 0) close(traced[1]), become_tool(&spec, &request, traced[0]);
    must(ptrace(PTRACE_SEIZE, tool, 0, OPTIONS), "ptrace");
    must(ptrace(PTRACE_INTERRUPT, tool, 0, 0), "ptrace"); /* so that it is listed */
    must(prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L), "prctl");
    must(write(traced[1], "!", 1), "write");
    supervise(tool, &(struct reaper){getpid(), trace, signal_all});
}
