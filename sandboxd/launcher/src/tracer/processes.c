/* The tool's processes. Every one is traced from its first instruction, and dies with the tracer.
 */

#include "tracer.h"

enum { NO_EXIT = INT_MAX };

struct threads threads;
static bool is_ending;

/* Processes that have ended. Each holds one of the machine's ids until its parent waits for it. */
static struct {
    size_t count;
    pid_t *items;
} zombies;

/* waitid fails for all but children and tracees. With these flags it changes nothing. */
bool is_own(pid_t id) {
    siginfo_t ignored;
    return id > 0 && !waitid(P_PID, id, &ignored, WEXITED | WSTOPPED | WNOHANG | WNOWAIT | __WALL);
}

/* One that has ended is no longer traced, but its parent may yet signal it or open a pidfd. */
static bool is_own_or_ended(pid_t id) { return is_own(id) || is_own(stat_field(id, PARENT)); }

/* The daemon's meters and the supervisor read these links in place of a /proc. */
static void list_in_proc(pid_t id, bool is_listed) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d", id);
    is_listed ? symlink(path, path + 1) : unlink(path + 1);
}

static struct thread *find(pid_t id) {
    EACH(thread, threads)
        if (thread->id == id) return thread;
    return NULL;
}

static struct thread *adopt(pid_t id) {
    struct thread *thread = find(id);
    if (thread) return thread;
    if (!(threads.items = realloc(threads.items, ++threads.count * sizeof *thread)))
        must(-1, "realloc");
    thread = &threads.items[threads.count - 1];
    *thread = (struct thread){.id = id, .is_process = !syscall(SYS_tgkill, id, id, 0)};
    if (thread->is_process) list_in_proc(id, true);
    return thread;
}

static size_t count_zombies(void) {
    for (size_t index = zombies.count; index--;)
        if (kill(zombies.items[index], 0)) zombies.items[index] = zombies.items[--zombies.count];
    return zombies.count;
}

static void add_zombie(pid_t id) {
    if (!(zombies.items = realloc(zombies.items, (zombies.count + 1) * sizeof id)))
        must(-1, "realloc");
    zombies.items[zombies.count++] = id;
}

/* Returns whether it was a process. */
static bool forget(pid_t id) {
    struct thread *thread = find(id);
    if (!thread) return true;
    bool is_process = thread->is_process;
    if (is_process) list_in_proc(id, false), add_zombie(id);
    *thread = threads.items[--threads.count];
    return is_process;
}

static int signal_others(int number, pid_t spared) {
    EACH(thread, threads) {
        bool is_spared = spared && !syscall(SYS_tgkill, thread->id, spared, 0);
        if (thread->is_process && !is_spared) kill(thread->id, number);
    }
    return 0;
}

int signal_all(int number) {
    is_ending |= number == SIGKILL;
    return signal_others(number, 0);
}

static bool is_own_group(pid_t group) {
    EACH(thread, threads)
        if (getpgid(thread->id) == group) return true;
    EACH(zombie, zombies)
        if (getpgid(*zombie) == group && is_own_or_ended(*zombie)) return true;
    return false;
}

/* With the processes that are being made just now. */
static size_t count_with_forks(void) {
    size_t count = threads.count + count_zombies();
    EACH(thread, threads) count += thread->call && thread->call->kind == FORK;
    return count;
}

/* Returns ALLOW, or what the syscall must return without being made. */
long judge(const struct traced_syscall *call, pid_t caller, const uint64_t *arguments) {
    pid_t target = arguments[call->argument];
    switch (call->kind) {
        case FORK:
            return count_with_forks() < plan->max_threads ? ALLOW : -EAGAIN;
        case KILL:
            if (target == -1) return signal_others(arguments[1], caller);
            /* fall through */
        case PROCESS_OR_GROUP:
            /* The tool began a session, so a group has only its processes, or none of them. */
            if (target < 0) return target != INT_MIN && is_own_group(-target) ? ALLOW : -ESRCH;
            /* fall through */
        case PROCESS: /* the kernel has its own errors for a negative one */
            return target <= 0 || is_own_or_ended(target) ? ALLOW : -ESRCH;
        case WHICH_AND_WHO: /* `mask` says "a process", and the next value "a group" */
            if ((int)arguments[0] == (int)call->mask)
                return !target || is_own_or_ended(target) ? ALLOW : -ESRCH;
            return (int)arguments[0] == (int)call->mask + 1 && !target ? ALLOW : -EPERM;
        default:
            return ALLOW;
    }
}

static void at_syscall(struct thread *thread) {
    struct registers registers;
    if (!get_registers(thread->id, &registers)) return;
    for (int index = 0; index < 6; index++) thread->arguments[index] = *argument(&registers, index);
    const struct traced_syscall *call = NULL;
    EACH(one, plan->traced)
        if (!call && one->number == syscall_number(&registers)) call = one;
    long verdict = call ? judge(call, thread->id, thread->arguments) : -ENOSYS;
    thread->call = call;
    if (verdict == ALLOW) verdict = on_entry(thread, &registers);
    if (verdict == ALLOW) return;
    thread->call = NULL;
    thread->used_to = 0;
    skip_syscall(thread->id, &registers, verdict);
}

static void at_stop(pid_t id, int status) {
    struct registers registers;
    struct thread *thread = adopt(id);
    unsigned long other = 0;
    long number = WSTOPSIG(status), event = status >> 16, passed_on = 0;
    if (event == PTRACE_EVENT_SECCOMP) {
        at_syscall(thread);
    } else if (event == PTRACE_EVENT_EXEC) {
        /* A thread that runs a program takes over the id of its process. */
        if (!ptrace(PTRACE_GETEVENTMSG, id, 0, &other) && other != (unsigned long)id) forget(other);
        thread = find(id);
        *thread = (struct thread){.id = id, .is_process = true};
        make_area(thread);
    } else if (event == PTRACE_EVENT_STOP) {
        if (number != SIGTRAP) return (void)ptrace(PTRACE_LISTEN, id, 0, 0); /* job control */
    } else if (event) { /* it has made a process or a thread */
        thread->call = NULL;
        if (!ptrace(PTRACE_GETEVENTMSG, id, 0, &other) && is_own(other)) adopt(other);
        thread = find(id);
    } else if (number == (SIGTRAP | 0x80)) {
        if (thread->call && get_registers(id, &registers)) on_return(thread, &registers);
        thread->call = NULL;
        thread->used_to = 0;
    } else {
        passed_on = number;
    }
    ptrace(thread->call ? PTRACE_SYSCALL : PTRACE_CONT, id, 0, passed_on);
}

/* Like waitpid for any process. With WNOHANG it returns NO_EXIT when it has done something else. */
pid_t trace(int *status, int flags) {
    for (;;) {
        pid_t id = waitpid(-1, status, flags | __WALL);
        if (id <= 0) return id;
        if (!WIFSTOPPED(*status) && forget(id)) return id;
        if (WIFSTOPPED(*status)) is_ending ? (void)kill(id, SIGKILL) : at_stop(id, *status);
        if (flags & WNOHANG) return NO_EXIT;
    }
}
