/* Finds the machine's path for a path of the sandbox's, as its mounts would. */

#include "tracer.h"

enum { MAX_LINKS = 40 };

/* What follows `directory` in `path`, if that is the same or beneath it. */
const char *beneath(const char *path, const char *directory) {
    size_t length = strlen(directory);
    return !strncmp(path, directory, length) && (!path[length] || path[length] == '/')
               ? path + length
               : NULL;
}

bool join(char *path, const char *first, const char *second) {
    char joined[PATH_MAX];
    return snprintf(joined, PATH_MAX, "%s%s", first, second) < PATH_MAX && strcpy(path, joined);
}

/* What no bind shows lies in `root`. Here and below, "" stands for /. */
static bool to_real(const char *path, struct place *place) {
    const char *rest = path, *found;
    place->bind = place->outer = NULL;
    EACH(bind, plan->binds) {
        if (!(found = beneath(path, bind->target))) continue;
        if (*found && (!place->outer || strlen(bind->target) >= strlen(place->outer->target)))
            place->outer = bind;
        if (found < rest) continue;
        place->bind = bind;
        rest = found;
    }
    bool is_machines = place->bind && *place->bind->source;
    if (!join(place->real, is_machines ? place->bind->source : root, is_machines ? rest : path))
        return false;
    if (redirect(place->real)) place->is_as_given = false;
    return true;
}

/* Returns whether it has changed the path. */
bool to_virtual(char *path) {
    bool was_redirected = undo_redirect(path);
    const char *rest = beneath(path, root), *target = "", *found;
    EACH(bind, plan->binds) {
        if (bind->origin != HOST || !(found = beneath(path, bind->source)) ||
            (rest && found <= rest))
            continue;
        target = strcmp(bind->source, bind->target) ? bind->target : NULL;
        rest = found;
    }
    return (rest && target && join(path, *target || *rest ? target : "/", rest)) || was_redirected;
}

static bool read_base(pid_t thread, int directory, char *base) {
    char link[48];
    snprintf(link, sizeof link, directory == AT_FDCWD ? "/proc/%d/cwd" : "/proc/%d/fd/%d", thread,
             directory);
    ssize_t size = readlink(link, base, PATH_MAX - 1);
    if (size <= 0 || *base != '/') return false;
    base[size] = '\0';
    to_virtual(base);
    if (!base[1]) *base = '\0';
    return true;
}

static bool is_directory(const char *path) {
    struct stat found;
    return !stat(path, &found) && S_ISDIR(found.st_mode);
}

/* Its links are the kernel's to follow. Other processes are not there. */
static bool in_proc(const char *done, const char *rest, struct place *place) {
    place->bind = NULL;
    place->is_as_given = false;
    if (!join(place->real, done, rest)) return false;
    const char *name = place->real + strlen("/proc");
    pid_t process = atoi(name += strspn(name, "/"));
    return !process || is_own(process) || join(place->real, root, "/proc/absent");
}

/* False leaves the path to the kernel, which will have its own error for it. */
bool resolve(pid_t thread, int directory, const char *path, enum ending ending,
             struct place *place) {
    char done[PATH_MAX] = "", todo[PATH_MAX], link[PATH_MAX];
    char *rest = strcpy(todo, path);
    place->is_in_a_loop = false;
    if (!*path || (*path != '/' && !read_base(thread, directory, done))) return false;
    if (*path == '/') to_virtual(todo);
    place->is_as_given = *path != '/'; /* unless it starts in a held directory */
    if (!to_real(done, place)) return false;
    const struct bind *first = place->bind;
    for (int links = 0; rest[strspn(rest, "/")];) {
        if (beneath(done, "/proc"))
            return in_proc(strcat(done, *rest == '/' ? "" : "/"), rest, place);
        rest += strspn(rest, "/");
        size_t length = strcspn(rest, "/"), end = strlen(done);
        if (end + length + 3 > PATH_MAX) return false;
        if (length == 1 && *rest == '.') {
            if (!*++rest) return join(place->real, place->real, "/.");
            continue;
        }
        bool is_parent = length == 2 && !strncmp(rest, "..", 2);
        bool is_last = !rest[length + strspn(rest + length, "/")];
        bool is_kept = is_last && (ending == AS_NAME || (ending == KEEP && !rest[length]));
        if (is_parent && ((is_last && ending == AS_NAME) || !is_directory(place->real)))
            return join(place->real, place->real, "/.."); /* for the kernel to refuse */
        if (is_parent && end) *strrchr(done, '/') = '\0';
        if (!is_parent) strncat(strcat(done, "/"), rest, length);
        rest += length;
        if (!to_real(done, place)) return false;
        place->is_as_given &= place->bind == first;
        if (is_parent || is_kept) continue;
        ssize_t size = readlink(place->real, link, PATH_MAX - 1);
        if (size < 0 && errno != EINVAL) break;
        if (size < 0) continue;
        link[size] = '\0';
        if ((place->is_in_a_loop = ++links > MAX_LINKS) || !join(todo, link, rest)) return false;
        done[*link == '/' ? 0 : end] = '\0';
        if (*link == '/') to_virtual(todo);
        rest = todo;
        place->is_as_given = false;
        if (!to_real(done, place)) return false;
    }
    return join(place->real, place->real, rest);
}
