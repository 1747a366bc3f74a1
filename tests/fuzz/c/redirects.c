/* The tracer reads the supervisor's table of held files, also one that is cut short. */

#include "fuzz.h"

#include "launcher/src/tracer/redirects.c"

const struct spec *plan = &(struct spec){.is_supervised = true};
const char *root = "";
bool is_own(pid_t id) { return false; }

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length) {
    static char *directory;
    char path[PATH_MAX];
    if (!directory) directory = enter_directory(), mkdir(".held", 0700);
    unlink(".held/table");
    int fd = creat(".held/table", 0600);
    write(fd, data, length), close(fd);
    load_redirects();
    assert(size == length);
    redirect(strcpy(path, ".held/a"));
    undo_redirect(strcpy(path, "/copy/a"));
    assert(strlen(path) < PATH_MAX);
    return 0;
}
