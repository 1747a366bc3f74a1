/* The tracer reads a script's first line, and makes the arguments that the kernel would. */

#include "fuzz.h"

#include "launcher/src/tracer/translate.c"

const struct spec *plan;
static uint64_t arguments[6];
static const char *old_argv[] = {"script", "word", NULL};

void load_redirects(void) {}
bool undo_redirect(char *real) { return false; }
bool to_virtual(char *path) { return false; }
bool resolve(pid_t thread, int directory, const char *path, enum ending ending, struct place *place) {
    return *path && snprintf(place->real, PATH_MAX, "/nonexistent/%s", path);
}
size_t peek(pid_t thread, uint64_t address, void *data, size_t size) {
    return address ? 0 : (memcpy(data, old_argv, sizeof old_argv), sizeof old_argv);
}
bool peek_text(pid_t thread, uint64_t address, char *text) { abort(); }
bool poke(pid_t thread, uint64_t address, const void *data, size_t size) { abort(); }
uint64_t reserve(struct thread *thread, size_t size) { abort(); }
uint64_t *argument(struct registers *registers, int index) { return arguments + index; }
uint64_t *result(struct registers *registers) { abort(); }
void set_registers(pid_t thread, struct registers *registers) {}

TARGET {
    static struct place script = {"script"};
    static char *directory;
    struct thread thread = {.call = &(struct traced_syscall){.kind = EXEC}};
    if (!directory) directory = enter_directory();
    unlink("script");
    int fd = creat("script", 0700);
    write(fd, data, size), close(fd);
    draft.size = 0;
    if (!run_script(&thread, NULL, "given", &script)) return 0;

    uint64_t *words = (uint64_t *)draft.data;
    const char *interpreter = draft.data + words[0];
    assert(!strpbrk(interpreter, " \t\n") && memmem(data, size, interpreter, strlen(interpreter)));
    assert(!strcmp(draft.data + words[draft.pointers - 1], "given"));
    assert(words[draft.pointers] == (uint64_t)old_argv[1] && !words[draft.pointers + 1]);
    return 0;
}
