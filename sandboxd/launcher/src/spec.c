/* Reads a spec, in the format of ../spec.py. Its strings stay in the payload. */

#include "launcher.h"

static struct bytes rest;

static _Noreturn void malformed(void) { fail(EBADMSG, "the launcher", "its spec is malformed"); }

static struct bytes field(void) {
    uint32_t size;
    if (rest.size <= sizeof size) malformed();
    memcpy(&size, rest.data, sizeof size);
    struct bytes found = {rest.data + sizeof size, size};
    if (size >= rest.size - sizeof size || found.data[size]) malformed();
    rest = (struct bytes){found.data + size + 1, rest.size - sizeof size - size - 1};
    return found;
}

static char *text(void) {
    struct bytes found = field();
    if (strlen(found.data) != found.size) malformed();
    return found.data;
}

/* -1 wraps around, to RLIM_INFINITY. */
static uint64_t number(void) {
    char *digits = text(), *end;
    uint64_t value = strtoull(digits, &end, 10);
    if (end == digits || *end) malformed();
    return value;
}

static void *allocate(size_t count, size_t size) {
    void *items = count <= rest.size ? calloc(count + 1, size) : NULL;
    if (!items) malformed();
    return items;
}

#define READ_EACH(item, list)                                    \
    (list).count = number();                                     \
    (list).items = allocate((list).count, sizeof *(list).items); \
    EACH(item, list)

struct spec decode_spec(struct bytes payload) {
    struct spec spec;
    rest = payload;
    spec.user.uid = number();
    spec.user.gid = number();
    spec.user.host_uid = number();
    spec.user.host_gid = number();
    spec.is_supervised = number();
    spec.tmpfs_options = text();
    spec.landlock_handled = number();
    spec.landlock_network = number();
    spec.landlock_scoped = number();
    spec.filter = field();
    READ_EACH(directory, spec.directories) *directory = text();
    READ_EACH(file, spec.files) {
        file->path = text();
        file->mode = number();
        file->content = field();
    }
    READ_EACH(link, spec.links) {
        link->path = text();
        link->destination = text();
    }
    READ_EACH(bind, spec.binds) {
        bind->target = text();
        bind->origin = number();
        bind->source = text();
        bind->attributes = number();
        bind->overlay = text();
        if ((bind->has_identity = number())) bind->device = number(), bind->inode = number();
        if ((bind->has_owner = number())) bind->owner_uid = number(), bind->owner_gid = number();
    }
    READ_EACH(rule, spec.rules) {
        rule->path = text();
        rule->rights = number();
    }
    READ_EACH(port, spec.ports) *port = number();
    READ_EACH(limit, spec.limits) {
        limit->resource = number();
        limit->value.rlim_cur = number();
        limit->value.rlim_max = number();
    }
    READ_EACH(call, spec.traced) {
        call->number = number();
        call->argument = number() % 6;
        call->kind = number();
        call->has_directory = number();
        call->flags = number() % 6;
        call->mask = number();
        call->follows_if_set = number();
    }
    spec.second_filter = field();
    spec.hides_files = number();
    spec.max_threads = number();
    if (rest.size) malformed();
    return spec;
}

void free_spec(struct spec *spec) {
    free(spec->directories.items);
    free(spec->files.items);
    free(spec->links.items);
    free(spec->binds.items);
    free(spec->rules.items);
    free(spec->ports.items);
    free(spec->limits.items);
    free(spec->traced.items);
}
