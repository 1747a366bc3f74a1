/* The supervisor's copies of held files, which take the place of the machine's for the tool.
 *
 * Its table has a target, a source and the target's inode for each, all ended by NUL. See
 * supervisor/broker/redirects.py.
 */

#include "tracer.h"

enum { FIELDS = 3 };

static char table[1 << 20];
static size_t size;

static const char *next(const char *field) { return field + strlen(field) + 1; }

#define EACH_TARGET(target) \
    for (const char *target = table; target < table + size; target = next(next(next(target))))

void load_redirects(void) {
    int fd = plan->is_supervised ? open(".held/table", O_RDONLY | O_NONBLOCK) : -1;
    ssize_t length = fd < 0 ? 0 : read(fd, table, sizeof table - FIELDS);
    size = length < 0 ? 0 : length;
    memset(table + size, 0, FIELDS); /* so that a row that is cut short ends too */
    if (fd >= 0) close(fd);
}

/* Like a mount, a redirect ends when the file that it covers is replaced. */
bool redirect(char *real) {
    struct stat covered;
    EACH_TARGET(target) {
        const char *rest = beneath(real, target), *source = next(target);
        if (rest && !lstat(target, &covered) && covered.st_ino == strtoull(next(source), NULL, 10))
            return join(real, source, rest);
    }
    return false;
}

bool undo_redirect(char *real) {
    EACH_TARGET(target) {
        const char *rest = beneath(real, next(target));
        if (rest) return join(real, target, rest);
    }
    return false;
}
