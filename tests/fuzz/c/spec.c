/* The launcher's spec: it is refused, or all of its strings lie in the payload. */

#include "fuzz.h"

/* Kept, since a refusal frees nothing. */
static void *allocated[16];
static size_t allocations;
#define calloc(count, size) (allocated[allocations++] = calloc(count, size))

#include "launcher/src/spec.c"

void fail(int code, const char *what, const char *cause) { _exit(1); }

TARGET {
    char *payload = copy_of(data, size, 0);
    if (!setjmp(refused)) {
        struct spec spec = decode_spec((struct bytes){payload, size});
        size_t total = strlen(spec.tmpfs_options) + spec.filter.size + spec.second_filter.size;
        EACH(path, spec.directories) total += strlen(*path);
        EACH(file, spec.files) total += strlen(file->path) + file->content.size;
        EACH(link, spec.links) total += strlen(link->path) + strlen(link->destination);
        EACH(bind, spec.binds) total += strlen(bind->target) + strlen(bind->source);
        EACH(rule, spec.rules) total += strlen(rule->path);
        EACH(call, spec.traced) assert(call->argument < 6u && call->flags < 6u);
        assert(total < size);
    }
    while (allocations) free(allocated[--allocations]);
    return 0;
}
