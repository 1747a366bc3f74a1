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

static pid_t wait_for_any(int *status, int flags) { return waitpid(-1, status, flags | __WALL); }
static int signal_namespace(int number) { return kill(-1, number); }
const struct reaper pid_1 = {1, wait_for_any, signal_namespace};

static int wait_for(pid_t tool, const struct reaper *reaper) {
    int code = -1, status;
    bool wait_for_all = false;
    sigset_t all;
    sigfillset(&all);
    for (struct packet packet;; close_fds(&packet)) {
        pid_t ended = (reaper ? reaper->wait : wait_for_any)(&status, WNOHANG);
        if (ended < 0) return code;
        if (ended == tool && code < 0)
            code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        receive(control, &packet, MSG_DONTWAIT);
        int number = atoi(packet.text);
        if (packet.size == 0) { /* the daemon is gone */
            if (code < 0) kill(-tool, SIGKILL);
            return code;
        } else if (packet.count) {
            lend_socket(packet.fds[0], number);
        } else if (packet.size > 0 && number == 0) {
            wait_for_all = true;
        } else if (code >= 0 && !wait_for_all) {
            return code;
        } else if (packet.size > 0) {
            if (reaper && (wait_for_all || number == SIGKILL))
                reaper->signal_all(number);
            else if (kill(-tool, number) && code < 0)
                kill(tool, number); /* it has no group yet */
        } else if (!ended) {
            sigwaitinfo(&all, NULL);
        }
    }
}

/* Signals must be blocked. Without a reaper, the tool is a job, and what it leaves lives on. */
_Noreturn void supervise(pid_t tool, const struct reaper *reaper) {
    struct packet packet;
    struct rusage used;
    close_all_but(0, control, -1);
    must(fcntl(control, F_SETOWN, reaper ? reaper->self : getpid()),
         "fcntl"); /* a packet raises SIGIO */
    must(fcntl(control, F_SETFL, O_ASYNC), "fcntl");
    int code = wait_for(tool, reaper), left_behind = 0, status;
    if (reaper) reaper->signal_all(SIGKILL);
    while (reaper && reaper->wait(&status, 0) > 0) left_behind++;
    must(getrusage(RUSAGE_CHILDREN, &used), "getrusage");
    long cpu = (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000;
    cpu += used.ru_utime.tv_usec + used.ru_stime.tv_usec;
    snprintf(packet.text, MAX_PACKET, "exit %d %ld %ld %d %ld", code, cpu, used.ru_maxrss,
             left_behind, used.ru_oublock);
    tell(control, packet.text, NULL, 0);
    /* Taking the namespaces down is slow, and a container's cgroup ends with it. So that waits
     * until the daemon has read the usage and sent its reply. */
    for (packet.size = !!reaper; packet.size; close_fds(&packet)) receive(control, &packet, 0);
    _exit(0);
}
