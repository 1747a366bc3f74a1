/* A traced thread's memory, and room there for translated paths.
 *
 * Below its stack pointer is no place for them, as Go's stacks are tiny. So each exec leaves a gap
 * at the top of the new stack.
 */

#include "tracer.h"

enum { AREA = 256 << 10, MAX_VECTORS = 4 << 20 };

static char own_area[AREA]; /* for processes that were forked from us, and have run nothing yet */

static int open_proc(pid_t thread, const char *name, int flags) {
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/%s", thread, name);
    return open(path, flags | O_CLOEXEC);
}

/* The file is slower. It can grow a stack, and old container engines allow only it. */
static size_t copy(pid_t thread, uint64_t address, void *data, size_t size, bool writes) {
    struct iovec ours = {data, size}, theirs = {(void *)address, size};
    ssize_t done = (writes ? process_vm_writev : process_vm_readv)(thread, &ours, 1, &theirs, 1, 0);
    if (done > 0 && (!writes || (size_t)done == size)) return done;
    int fd = open_proc(thread, "mem", writes ? O_WRONLY : O_RDONLY);
    done = writes ? pwrite(fd, data, size, address) : pread(fd, data, size, address);
    close(fd);
    return done < 0 ? 0 : done;
}

/* It stops short at a page that is not mapped. */
size_t peek(pid_t thread, uint64_t address, void *data, size_t size) {
    return address ? copy(thread, address, data, size, false) : 0;
}

bool poke(pid_t thread, uint64_t address, const void *data, size_t size) {
    return address && copy(thread, address, (void *)data, size, true) == size;
}

/* `text` holds PATH_MAX bytes. */
bool peek_text(pid_t thread, uint64_t address, char *text) {
    return memchr(text, '\0', peek(thread, address, text, 256)) ||
           memchr(text, '\0', peek(thread, address, text, PATH_MAX));
}

/* After an exec: moves argc, argv, the environment and the auxiliary vector down the stack. */
void make_area(struct thread *thread) {
    static uint64_t words[MAX_VECTORS / sizeof(uint64_t)];
    struct registers registers;
    size_t have = 0, count = 1;
    if (!get_registers(thread->id, &registers)) return;
    uint64_t *top = stack_pointer(&registers);
    for (int ends = 0; ends < 3;) {
        if (count + 2 > have) {
            size_t more = have + 512 > sizeof words / 8
                              ? 0
                              : peek(thread->id, *top + 8 * have, words + have, 4096);
            if (more < 8) break;
            have += more / 8;
            continue;
        }
        bool is_end = !words[count];
        count += ends < 2 ? 1 : 2; /* the last vector has pairs */
        ends += is_end;
        if (ends < 3) continue;
        thread->area = *top - AREA;
        *top = (thread->area - 8 * count) & ~15ul;
        if (!poke(thread->id, *top, words, 8 * count)) break;
        set_registers(thread->id, &registers);
        return;
    }
    kill(thread->id, SIGKILL); /* a program that may be run and not read is closed to us */
}

/* A number in /proc/ID/stat, counted as in proc(5), or else 0. */
uint64_t stat_field(pid_t thread, int number) {
    char text[1024] = "";
    int fd = open_proc(thread, "stat", O_RDONLY);
    read(fd, text, sizeof text - 1);
    close(fd);
    char *at = strrchr(text, ')');
    for (int field = 2; at && field < number; field++) at = strchr(at + 1, ' ');
    return at ? strtoul(at, NULL, 10) : 0;
}

/* An address that no other thread's syscall is using, until this one's returns. Or else 0. */
uint64_t reserve(struct thread *thread, size_t size) {
    static uint64_t own_stack;
    size_t from = 0;
    if (!own_stack) own_stack = stat_field(getpid(), START_OF_STACK);
    if (!thread->area) {
        uint64_t stack = stat_field(thread->id, START_OF_STACK);
        thread->area = stack == own_stack ? (uint64_t)own_area : stack ? stack - AREA : 0;
    }
    size = (size + 15) & ~15ul;
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        EACH(other, threads) {
            if (other->area != thread->area || other->used_to <= from ||
                other->used_from >= from + size)
                continue;
            from = other->used_to;
            has_moved = true;
        }
    }
    if (!thread->area || from + size > AREA) return 0;
    thread->used_from = from;
    thread->used_to = from + size;
    return thread->area + from;
}
