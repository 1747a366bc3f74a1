/* A container's PID 1. It is linked statically and mounted into any image.
 *
 * It connects to the daemon's socket and says "hello", with a descriptor of the container's root.
 * It decides nothing. The daemon asks, and gets "ok" or "error ERRNO TEXT":
 *
 *   "socket FAMILY TYPE PROTOCOL"   makes a socket in this network namespace and hands it over
 *   "send BYTES", with a socket     sends on it, with this process's capabilities
 *   "park THREADS", with the start socket, the three streams, the syscall filter in a memfd and
 *                                   perhaps a Landlock ruleset
 *
 * "park" is answered with "ready" and the seccomp listener. From there on the packets are those of
 * sandboxd/launcher/protocol.py. Whenever the daemon's socket closes, PID 1 exits, and with it the
 * kernel ends every process in the container.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LANDLOCK_RESTRICT_SELF = 446, WAIT_KILLABLE_RECV = 32 };
enum { START, STDIN, STDOUT, STDERR, FILTER, RULESET, MAX_FDS }; /* what comes with "park" */

struct packet {
    char text[256];
    size_t size;
    int fds[MAX_FDS]; /* -1 where there is none */
};

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(MAX_FDS * sizeof(int))];
};

static int control;

static void tell(const char *text, int fd) {
    struct iovec data = {(char *)text, strlen(text)};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    union rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof fd),
                                      .cmsg_level = SOL_SOCKET,
                                      .cmsg_type = SCM_RIGHTS}};
    if (fd >= 0) {
        memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
        message.msg_control = &rights;
        message.msg_controllen = CMSG_SPACE(sizeof fd);
    }
    if (sendmsg(control, &message, MSG_NOSIGNAL) < 0) _exit(1);
    if (fd >= 0) close(fd);
}

static void tell_error(const char *what) {
    char text[1024];
    snprintf(text, sizeof text, "error %d %.900s: %s", errno, what, strerror(errno));
    tell(text, -1);
}

static long must(long result, const char *what) {
    if (result >= 0) return result;
    tell_error(what);
    _exit(1);
}

/* Exits once the daemon has closed the channel. */
static struct packet receive(int channel) {
    struct packet packet = {0};
    union rights rights;
    struct iovec data = {packet.text, sizeof packet.text - 1};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    ssize_t size = recvmsg(channel, &message, MSG_CMSG_CLOEXEC);
    if (size <= 0) _exit(1);
    packet.size = size;
    memset(packet.fds, -1, sizeof packet.fds);
    if (message.msg_controllen)
        memcpy(packet.fds, CMSG_DATA(&rights.header), rights.header.cmsg_len - CMSG_LEN(0));
    return packet;
}

static void *map(int fd, size_t size) {
    int flags = MAP_PRIVATE | (fd < 0 ? MAP_ANONYMOUS : 0);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);
    must(memory == MAP_FAILED ? -1 : 0, "mmap");
    return memory;
}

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

/* Returns the listener for refused syscalls, or -1 if the host has its own. They still fail. */
static int load_filter(int fd) {
    size_t size = must(lseek(fd, 0, SEEK_END), "lseek");
    struct sock_fprog program = {size / 8, map(fd, size)};
    int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER;
    /* A signal must not restart a syscall that the supervisor has begun. Linux 5.19 has this. */
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags | WAIT_KILLABLE_RECV, &program);
    if (listener < 0 && errno == EINVAL)
        listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
    if (listener >= 0 || errno != EBUSY) return must(listener, "seccomp");
    must(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program), "seccomp");
    return -1;
}

/* The command is a directory, argc, argv and the environment, each ended by NUL. */
static _Noreturn void execute(struct packet command) {
    size_t size = atol(command.text), count = 0;
    char *directory = map(command.fds[0], size), *end = directory + size;
    char *word = directory + strlen(directory) + 1;
    size_t argc = atol(word);
    char **words = map(-1, (size + 2) * sizeof *words);
    while ((word += strlen(word) + 1) < end) {
        if (count == argc) count++; /* a null pointer ends argv */
        words[count++] = word;
    }
    must(chdir(directory), directory);
    environ = words + argc + 1;
    execvp(words[0], words);
    int missing = errno == ENOENT;
    const char *cause = missing ? "command not found in the sandbox" : strerror(errno);
    fprintf(stderr, "sandboxd: %s: %s\n", words[0], cause);
    _exit(missing ? 127 : 126);
}

/* The order of confinement, on top of what the engine has done. */
static _Noreturn void become_tool(const int *fds) {
    sigset_t none;
    sigemptyset(&none);
    must(sigprocmask(SIG_SETMASK, &none, NULL), "sigprocmask");
    /* By syscall: the C library won't reset its own signals, and an engine may ignore those. */
    static const unsigned long default_action[4];
    for (int number = 1; number < NSIG; number++)
        syscall(SYS_rt_sigaction, number, default_action, NULL, NSIG / 8);
    umask(022);
    must(setsid(), "setsid");
    for (int number = 0; number < 3; number++) must(dup2(fds[STDIN + number], number), "dup2");
    must(prctl(PR_SET_DUMPABLE, 1L, 0L, 0L, 0L), "prctl");
    /* PID 1 shares the memory limit, and must outlive the tool to report it. */
    int score = must(open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC), "oom_score_adj");
    must(write(score, "1000", 4), "oom_score_adj");
    if (fds[RULESET] >= 0) must(syscall(LANDLOCK_RESTRICT_SELF, fds[RULESET], 0), "landlock");
    shield_init(getpid());
    tell("ready", load_filter(fds[FILTER]));
    execute(receive(fds[START]));
}

static int wait_for(pid_t tool) {
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    int children = must(signalfd(-1, &child, 0), "signalfd"), status, code = -1, wait_for_all = 0;
    struct pollfd events[] = {{children, POLLIN, 0}, {control, POLLIN, 0}};
    struct signalfd_siginfo ignored;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) >= 0;) {
        if (pid == tool && code < 0)
            code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        /* While there are orphans to reap, still look at the control socket in between. */
        int ready = poll(events, 2, pid ? 0 : -1);
        /* The C library keeps its own signals unblocked, and the tool can send those too. */
        if (ready < 0 && errno != EINTR) must(ready, "poll");
        if (ready > 0 && events[0].revents) must(read(children, &ignored, sizeof ignored), "read");
        if (ready > 0 && events[1].revents) {
            int number = atoi(receive(control).text);
            wait_for_all |= !number;
            kill(wait_for_all || number == SIGKILL ? -1 : -tool, number);
        }
        if (code >= 0 && !wait_for_all) break;
    }
    return code;
}

static _Noreturn void supervise(pid_t tool) {
    int code = wait_for(tool), left_behind = 0;
    kill(-1, SIGKILL);
    while (waitpid(-1, NULL, __WALL) > 0) left_behind++;
    struct rusage used;
    must(getrusage(RUSAGE_CHILDREN, &used), "getrusage");
    long cpu = (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000;
    cpu += used.ru_utime.tv_usec + used.ru_stime.tv_usec;
    char text[96];
    snprintf(text, sizeof text, "exit %d %ld %ld %d %ld", code, cpu, used.ru_maxrss, left_behind,
             used.ru_oublock);
    tell(text, -1);
    /* The cgroup ends with the container, and the daemon has yet to read it. */
    for (;;) receive(control);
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

static _Noreturn void park(const struct packet *request, int threads) {
    sigset_t all;
    sigfillset(&all);
    must(sigprocmask(SIG_SETMASK, &all, NULL), "sigprocmask");
    hold_threads(threads - 1);
    /* Closes PID 1's memory and descriptors to the tool. */
    must(prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L), "prctl");
    pid_t tool = must(fork(), "fork");
    if (tool == 0) become_tool(request->fds);
    for (int index = 0; index < MAX_FDS; index++) close(request->fds[index]);
    supervise(tool);
}

int main(int argc, char **argv) {
    struct sockaddr_un daemon = {.sun_family = AF_UNIX};
    if (argc != 2 || getpid() != 1) return 2;
    strncpy(daemon.sun_path, argv[1], sizeof daemon.sun_path - 1);
    control = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connect(control, (struct sockaddr *)&daemon, sizeof daemon)) return 1;
    tell("hello", must(open("/", O_PATH), "/"));
    for (;;) {
        struct packet request = receive(control);
        int family, type, protocol, threads;
        if (sscanf(request.text, "socket %d %d %d", &family, &type, &protocol) == 3) {
            int made = socket(family, type, protocol);
            made < 0 ? tell_error("socket") : tell("ok", made);
        } else if (!strncmp(request.text, "send ", 5)) {
            must(send(request.fds[0], request.text + 5, request.size - 5, 0), "send");
            close(request.fds[0]);
            tell("ok", -1);
        } else if (sscanf(request.text, "park %d", &threads) == 1) {
            park(&request, threads);
        } else {
            return 2;
        }
    }
}
