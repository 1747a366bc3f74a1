/* With no argument this is the launcher, and its standard input is the daemon's socket. With the
 * path of a socket it is a container's PID 1, and with `--trace DIRECTORY` a tracer. It is linked
 * statically, so it runs in any image. */

#include "launcher.h"

int main(int argc, char **argv) {
    /* By syscall: the C library won't reset its own signals, and an engine may ignore those. */
    static const unsigned long default_action[4];
    for (int number = 1; number < NSIG; number++)
        syscall(SYS_rt_sigaction, number, default_action, NULL, NSIG / 8);
    umask(022);
    if (argc == 2) serve_container(argv[1]);
    if (!write_file("/proc/self/oom_score_adj", "1000")) return 1; /* tools are killed first */
    if (argc == 3) start_traced(argv[2]);
    serve(0);
}
