/* A container's PID 1. It connects to the daemon's socket and says "hello", with a descriptor of
 * the container's root. The daemon then asks one of these, and gets descriptors or an error:
 *
 *   "listen PORT..."             answered with "ok" and the sockets of network.c
 *   "park THREADS IS_SUPERVISED" comes with the syscall filter in a memfd, the start socket, the
 *                                three streams and perhaps a Landlock ruleset. Answered with
 *                                "ready" and the seccomp listener. The rest is in ../protocol.py
 *
 * When the daemon's socket closes, PID 1 exits, and the kernel ends every process in the container.
 */

#include "launcher.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/un.h>

enum { FILTER, ITS_START, ITS_STDIN, RULESET = ITS_STDIN + 3 }; /* what comes with "park" */

/* PID 1 has the tool's uid and cgroup, so the tool could lower its priority or its limits until it
 * can't end the tool. Every id below the tool's own is one of PID 1's threads. */
static void shield_init(unsigned tool) {
    enum { NUMBER = 0, FIRST = 16, SECOND = 24 }; /* in seccomp_data; an argument's low half */
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, NUMBER),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_setpriority, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIRST),
        BPF_JUMP(BPF_JMP | BPF_JEQ, PRIO_USER, 10, 0), /* to refuse */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SECOND),
        BPF_STMT(BPF_JMP | BPF_JA, 6), /* to compare */
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_prlimit64, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_sched_setaffinity, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_sched_setattr, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_sched_setparam, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_sched_setscheduler, 0, 4), /* else to allow */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIRST),
        /* compare: 0 is the caller itself */
        BPF_JUMP(BPF_JMP | BPF_JEQ, 0, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE, tool, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), /* refuse */
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),         /* allow */
    };
    struct sock_fprog program = {sizeof code / sizeof *code, code};
    must(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program), "seccomp");
}

/* The order of confinement, on top of what the engine has done. */
static _Noreturn void become_tool(const struct packet *request, bool is_supervised) {
    const int *fds = request->fds;
    struct bytes program = {.size = must(lseek(fds[FILTER], 0, SEEK_END), "lseek")};
    program.data = map_memory(program.size);
    must(pread(fds[FILTER], program.data, program.size, 0), "read");
    must(setsid(), "setsid");
    for (int number = 0; number < 3; number++) must(dup2(fds[ITS_STDIN + number], number), "dup2");
    must(prctl(PR_SET_DUMPABLE, 1L, 0L, 0L, 0L), "prctl");
    /* PID 1 shares the memory limit, and must outlive the tool to report it. */
    if (!write_file("/proc/self/oom_score_adj", "1000")) must(-1, "oom_score_adj");
    if (request->count > RULESET) restrict_to(fds[RULESET]);
    shield_init(getpid());
    int listener = load_filter(program, is_supervised);
    tell(control, "ready", &listener, listener >= 0);
    close_all_but(3, control, fds[ITS_START]);
    run_tool(fds[ITS_START]);
}

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

/* The engine's runtime needs room in the process limit to start. Idle threads then fill that room,
 * so that the tool gets exactly its limit, and the cgroup's peak is the tool's. */
static void hold_threads(int count) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 * 1024);
    while (count-- > 0)
        if ((errno = pthread_create(&thread, &small, idle, NULL))) must(-1, "pthread_create");
}

static _Noreturn void park(const struct packet *request, int threads, bool is_supervised) {
    block_signals(true);
    hold_threads(threads - 1);
    /* Closes PID 1's memory and descriptors to the tool. */
    must(prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L), "prctl");
    pid_t tool = must(fork(), "fork");
    if (tool) supervise(tool, &pid_1);
    become_tool(request, is_supervised);
}

static void listen_on_ports(char *list) {
    uint16_t ports[MAX_FDS];
    int fds[MAX_FDS];
    size_t count = 0;
    while (*list && count < MAX_FDS) ports[count++] = strtoul(list, &list, 10);
    count = open_listeners(ports, count, fds);
    tell(control, "ok", fds, count);
}

_Noreturn void serve_container(const char *socket_path) {
    struct sockaddr_un daemon = {.sun_family = AF_UNIX};
    strncpy(daemon.sun_path, socket_path, sizeof daemon.sun_path - 1);
    control = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (getpid() != 1 || connect(control, (struct sockaddr *)&daemon, sizeof daemon)) _exit(2);
    int root = must(open("/", O_PATH), "/"), threads, is_supervised;
    tell(control, "hello", &root, 1);
    for (struct packet request;;) {
        receive(control, &request, 0);
        if (sscanf(request.text, "park %d %d", &threads, &is_supervised) == 2)
            park(&request, threads, is_supervised);
        if (strncmp(request.text, "listen", strlen("listen"))) _exit(1);
        listen_on_ports(request.text + strlen("listen"));
    }
}
