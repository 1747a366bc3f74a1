/* Waits for a tool, passes signals to it, and says how it ended. PID 1 does this under the tool's
 * filter, so it may use only the ESSENTIAL syscalls of policy/syscalls.py. */

#include "launcher.h"

#include <sys/wait.h>

void block_signals(bool blocked) {
    sigset_t set;
    blocked ? sigfillset(&set) : sigemptyset(&set);
    must(sigprocmask(SIG_SETMASK, &set, NULL), "sigprocmask");
}

/* Closes the descriptors from `lowest` on. -1 keeps none. */
void close_all_but(int lowest, int one, int other) {
    int kept[] = {one < other ? one : other, one < other ? other : one, INT32_MAX};
    for (int index = 0; index < 3; index++) {
        if (kept[index] > lowest)
            must(syscall(SYS_close_range, lowest, kept[index] - 1, 0), "close_range");
        if (kept[index] >= lowest && index < 2) lowest = kept[index] + 1;
    }
}

/* The daemon connects it to a port inside, to publish that. */
static void lend_socket(int reply, int family) {
    int made = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    tell(reply, "socket", &made, made >= 0);
    if (made >= 0) close(made);
}

/* `everyone` is what to give kill(2) for all of the tool's processes. */
static int wait_for(pid_t tool, pid_t everyone) {
    int code = -1, status;
    bool wait_for_all = false;
    sigset_t all;
    sigfillset(&all);
    for (struct packet packet;; close_fds(&packet)) {
        pid_t ended = waitpid(-1, &status, WNOHANG | __WALL);
        if (ended < 0) return code;
        if (ended == tool && code < 0)
            code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        receive(control, &packet, MSG_DONTWAIT);
        int number = atoi(packet.text);
        if (packet.size == 0) { /* the daemon is gone */
            kill(everyone, SIGKILL);
            _exit(1);
        } else if (packet.count) {
            lend_socket(packet.fds[0], number);
        } else if (packet.size > 0 && number == 0) {
            wait_for_all = true;
        } else if (code >= 0 && !wait_for_all) {
            return code;
        } else if (packet.size > 0) {
            /* A tool that has only just been forked has no group yet. */
            if (kill(wait_for_all || number == SIGKILL ? everyone : -tool, number) && code < 0)
                kill(tool, number);
        } else if (!ended) {
            sigwaitinfo(&all, NULL);
        }
    }
}

/* Signals must be blocked. Unless it `is_init`, the tool is a job, and what it leaves lives on. */
_Noreturn void supervise(pid_t tool, bool is_init) {
    struct packet packet;
    struct rusage used;
    close_all_but(0, control, -1);
    must(fcntl(control, F_SETOWN, is_init ? 1 : getpid()), "fcntl"); /* a packet raises SIGIO */
    must(fcntl(control, F_SETFL, O_ASYNC), "fcntl");
    int code = wait_for(tool, is_init ? -1 : -tool), left_behind = 0;
    if (is_init) kill(-1, SIGKILL);
    while (is_init && waitpid(-1, NULL, __WALL) > 0) left_behind++;
    must(getrusage(RUSAGE_CHILDREN, &used), "getrusage");
    long cpu = (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000;
    cpu += used.ru_utime.tv_usec + used.ru_stime.tv_usec;
    snprintf(packet.text, MAX_PACKET, "exit %d %ld %ld %d %ld", code, cpu, used.ru_maxrss,
             left_behind, used.ru_oublock);
    tell(control, packet.text, NULL, 0);
    /* Taking the namespaces down is slow, and a container's cgroup ends with it. So that waits
     * until the daemon has read the usage and sent its reply. */
    for (packet.size = is_init; packet.size; close_fds(&packet)) receive(control, &packet, 0);
    _exit(0);
}
