/* Writes this process's memory image. It allocates nothing meanwhile, as the heap is being copied.
 */

#include "image.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <ucontext.h>

#ifdef __x86_64__
#define RSEQ_SIGNATURE 0x53053053
#else
#define RSEQ_SIGNATURE 0xd428bc00
#endif

enum { MAX_MAPS = 16 << 20, RSEQ_SIZE = 32 };

/* What the kernel holds for the process. The image has this copy. */
static struct {
    ucontext_t context;
    struct sigaction actions[NSIG];
    stack_t signal_stack;
    struct rlimit limits[RLIM_NLIMITS];
    mode_t umask;
    char name[16], *rseq;
    int *tid;
    void *robust_list;
    size_t robust_list_size;
} saved;
static volatile bool is_resumed;

static bool put(const void *data, size_t size) {
    for (ssize_t written; size; data = (const char *)data + written, size -= written)
        if ((written = write(IMAGE_FD, data, size)) <= 0) return false;
    return true;
}

static bool is_zero(const char *page, size_t size) {
    return !*page && !memcmp(page, page + 1, size - 1);
}

/* Anonymous memory begins as zeros, and much of it stays so. */
static bool put_runs(const struct region *region) {
    size_t page = getpagesize();
    for (struct run run = {0, 0}; run.offset < region->size; run.offset += run.size + page) {
        char *first = region->start + run.offset;
        for (run.size = 0; run.offset + run.size < region->size; run.size += page)
            if (region->kind != PRIVATE_FILE && is_zero(first + run.size, page)) break;
        if (run.size && !(put(&run, sizeof run) && put(first, run.size))) return false;
    }
    return true;
}

static unsigned long kibibytes(const char *entry, const char *key) {
    return strtoul(strstr(entry, key) + strlen(key), NULL, 10);
}

static bool put_regions(char *smaps) {
    struct region region;
    for (char *entry = smaps, *flags; (flags = strstr(entry, "\nVmFlags:"));) {
        char *next = strchr(flags + 1, '\n');
        *next = '\0';
        if (!parse_region(entry, &region)) return false;
        region.wipe_on_fork = strstr(flags, " wf");
        bool is_changed = kibibytes(entry, "\nAnonymous:") || kibibytes(entry, "\nSwap:");
        entry = next + 1;
        if (region.kind == END || region.start == smaps) continue;
        if (!put(&region, sizeof region)) return false;
        if (is_changed && !(region.protection & PROT_READ && put_runs(&region))) return false;
        if (!put(&(struct run){0, 0}, sizeof(struct run))) return false;
    }
    return put(&(struct region){.kind = END}, sizeof region);
}

/* The fields of /proc/self/stat, as proc(5) numbers them. */
static bool read_layout(char *buffer, struct prctl_mm_map *layout) {
    uint64_t field[52] = {0};
    char *at = read_file("/proc/self/stat", buffer, MAX_MAPS);
    if (!at) return false;
    at = strrchr(at, ')') + strlen(") R");
    for (int number = 4; number < 52; number++) field[number] = strtoull(at, &at, 10);
    *layout = (struct prctl_mm_map){.start_code = field[26],
                                    .end_code = field[27],
                                    .start_stack = field[28],
                                    .start_data = field[45],
                                    .end_data = field[46],
                                    .start_brk = field[47],
                                    .brk = syscall(SYS_brk, 0),
                                    .env_start = field[50],
                                    .env_end = field[51]};
    return true;
}

static void resume(void) {
    is_resumed = true;
    setcontext(&saved.context);
}

__attribute__((noinline)) static bool put_image(void) {
    struct header header = {.thread_pointer = __builtin_thread_pointer(), .resume = resume};
    /* Shared, so that it joins no other mapping and can be left out. */
    char *buffer = mmap(NULL, MAX_MAPS, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return buffer != MAP_FAILED && read_layout(buffer, &header.layout) &&
           put(&header, sizeof header) && read_file("/proc/self/smaps", buffer, MAX_MAPS) &&
           put_regions(buffer);
}

static bool save_kernel_state(void) {
    const ptrdiff_t *rseq_offset = dlsym(RTLD_DEFAULT, "__rseq_offset");
    const unsigned *rseq_size = dlsym(RTLD_DEFAULT, "__rseq_size");
    if (rseq_size && *rseq_size) saved.rseq = (char *)__builtin_thread_pointer() + *rseq_offset;
    for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &saved.actions[number]);
    for (int which = 0; which < RLIM_NLIMITS; which++) getrlimit(which, &saved.limits[which]);
    saved.umask = umask(0);
    return !sigaltstack(NULL, &saved.signal_stack) && !prctl(PR_GET_NAME, saved.name) &&
           !prctl(PR_GET_TID_ADDRESS, &saved.tid) && saved.tid &&
           !syscall(SYS_get_robust_list, 0, &saved.robust_list, &saved.robust_list_size);
}

static void restore_kernel_state(void) {
    *saved.tid =
        syscall(SYS_set_tid_address, saved.tid); /* the C library's copy, as after a fork */
    syscall(SYS_set_robust_list, saved.robust_list, saved.robust_list_size);
    if (saved.rseq) syscall(SYS_rseq, saved.rseq, RSEQ_SIZE, 0, RSEQ_SIGNATURE);
    for (int number = 1; number < NSIG; number++) sigaction(number, &saved.actions[number], NULL);
    for (int which = 0; which < RLIM_NLIMITS; which++) setrlimit(which, &saved.limits[which]);
    sigaltstack(&saved.signal_stack, NULL);
    umask(saved.umask);
    prctl(PR_SET_NAME, saved.name);
}

/* Returns 0 once the image is written, 1 in each process that resumes it, and -1 on failure. */
int dump(void) {
    if (!save_kernel_state() || getcontext(&saved.context)) return -1;
    if (!is_resumed) return put_image() ? 0 : -1;
    restore_kernel_state();
    return 1;
}
