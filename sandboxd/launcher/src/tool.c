/* The tool's process, confined and parked. It executes one command, or starts many as jobs. */

#include "launcher.h"

#include <sys/ioctl.h>

struct command {
    char *directory, **argv, **environment;
};

/* The payload is a directory, argc, argv and the environment, each ended by NUL. */
static struct command decode_command(struct bytes payload) {
    char *word = payload.data + strlen(payload.data) + 1;
    char **words = map_memory((payload.size + 2) * sizeof *words);
    size_t argc = atol(word), count = 0;
    while ((word += strlen(word) + 1) < payload.data + payload.size) {
        if (count == argc) count++; /* a null pointer ends argv */
        words[count++] = word;
    }
    return (struct command){payload.data, words, words + argc + 1};
}

/* The process leads a session. `stdio`, if given, replaces its streams. */
static _Noreturn void execute(struct command command, const int *stdio) {
    char text[MAX_PACKET];
    for (int number = 0; stdio && number < 3; number++) must(dup2(stdio[number], number), "dup2");
    if (stdio && isatty(0)) must(ioctl(0, TIOCSCTTY, 0), "taking the terminal");
    must(chdir(command.directory), command.directory);
    block_signals(false);
    environ = command.environment;
    execvp(command.argv[0], command.argv);
    bool is_missing = errno == ENOENT; /* the exit codes are a shell's */
    const char *cause = is_missing ? "command not found in the sandbox" : strerror(errno);
    write(2, text, snprintf(text, sizeof text, "sandboxd: %.1000s: %s\n", command.argv[0], cause));
    _exit(is_missing ? 127 : 126);
}

/* A job comes with a socket and three streams. A parent does for it what PID 1 does for a tool. */
static _Noreturn void run_job(const struct packet *request) {
    control = request->fds[1];
    signal(SIGCHLD, SIG_DFL);
    pid_t job = must(clone_process(0), "fork");
    if (job) supervise(job, NULL);
    must(setsid(), "setsid");
    execute(decode_command(map_payload(request)), request->fds + 2);
}

static _Noreturn void serve_jobs(int start) {
    close_all_but(3, start, -1);
    signal(SIGCHLD, SIG_IGN);
    for (struct packet request;; close_fds(&request)) {
        receive(start, &request, 0);
        if (request.count != 5) _exit(0);
        control = request.fds[1];
        pid_t parent = clone_process(0);
        if (parent == 0) run_job(&request);
        if (parent < 0) tell_error(errno, "fork", strerror(errno));
    }
}

/* As descriptors 3 and 4. Whatever is there now moves out of the way first. */
static void inherit(int *fds, size_t count) {
    if (count) control = must(fcntl(control, F_DUPFD_CLOEXEC, 5), "fcntl");
    for (size_t index = 0; index < count; index++)
        fds[index] = must(fcntl(fds[index], F_DUPFD_CLOEXEC, 5), "fcntl");
    for (size_t index = 0; index < count; index++) must(dup2(fds[index], 3 + index), "dup2");
}

_Noreturn void run_tool(int start) {
    struct packet request;
    receive(start, &request, 0);
    if (!request.count) _exit(1);
    struct command command = decode_command(map_payload(&request));
    if (!command.argv[0]) serve_jobs(start);
    if (request.count < 4) inherit(request.fds + 1, request.count - 1);
    execute(command, request.count == 4 ? request.fds + 1 : NULL);
}
