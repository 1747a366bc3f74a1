/* Becomes the process whose memory image is on descriptor 3. Its arguments become that process's.
 *
 * An import may have written anything there. So every write stays within a new mapping, and the
 * descriptor, which all calls share, is closed before the image's code runs.
 */

#include "image.h"

enum { ARCH_SET_FS = 0x1002, POPULATE_WRITE = 23, STACK_ROOM = 64 << 20, MAX_TRIES = 8 };

static char **arguments;
static off_t position;

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "sandboxd: cannot resume the preloaded program: %s: %s\n", what,
            strerror(errno));
    _exit(126);
}

static void get(void *data, size_t size) {
    for (ssize_t got; size; data = (char *)data + got, size -= got, position += got)
        require((got = pread(IMAGE_FD, data, size, position)) > 0, "its image");
}

/* Now and then this program lies where the image must go. Started again, it lies elsewhere. */
static void start_again(void) {
    char tries[16];
    int count = getenv("TRIES") ? atoi(getenv("TRIES")) : 0;
    require(count < MAX_TRIES, "its addresses");
    snprintf(tries, sizeof tries, "TRIES=%d", count + 1);
    require(!execve(arguments[0], arguments, (char *[]){tries, NULL}), "exec");
}

static void map_region(const struct region *region, int protection) {
    int fd = -1,
        flags = MAP_FIXED_NOREPLACE | (region->kind == SHARED_FILE ? MAP_SHARED : MAP_PRIVATE);
    if (region->kind == PRIVATE_FILE || region->kind == SHARED_FILE) {
        fd = open(region->name, O_RDONLY | O_CLOEXEC);
        require(fd >= 0, region->name);
    } else {
        flags |= MAP_ANONYMOUS | MAP_NORESERVE | (region->kind == STACK ? MAP_GROWSDOWN : 0);
    }
    if (region->kind == STACK && labs(region->start - (char *)&fd) < STACK_ROOM) start_again();
    void *mapped =
        mmap(region->start, region->size, protection, flags, fd, fd < 0 ? 0 : region->offset);
    if (mapped == MAP_FAILED && errno == EEXIST) start_again();
    require(mapped == region->start, "mmap");
    if (fd >= 0) close(fd);
    if (region->wipe_on_fork) madvise(region->start, region->size, MADV_WIPEONFORK);
}

/* The image's C library has pointers into it. */
static void move_vdso(const struct region *wanted) {
    static char maps[1 << 20];
    struct region ours;
    static char *text;
    if (!text) require((text = read_file("/proc/self/maps", maps, sizeof maps)), "its mappings");
    for (char *line = text; *line; line = strchr(line, '\n') + 1) {
        if (!parse_region(line, &ours) || strcmp(ours.name, wanted->name)) continue;
        int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
        require(mremap(ours.start, ours.size, wanted->size, flags, wanted->start) != MAP_FAILED,
                "the vDSO");
        return;
    }
    require(false, "the vDSO");
}

static void restore_region(const struct region *region) {
    struct run run;
    get(&run, sizeof run);
    int protection = region->protection | (run.size ? PROT_WRITE : 0);
    map_region(region, protection);
    if (region->kind == VDSO) move_vdso(region);
    for (; run.size; get(&run, sizeof run)) {
        require(run.offset < region->size && run.size <= region->size - run.offset, "its image");
        madvise(region->start + run.offset, run.size, POPULATE_WRITE); /* saves a fault a page */
        get(region->start + run.offset, run.size);
    }
    if (protection != region->protection)
        require(!mprotect(region->start, region->size, region->protection), "mprotect");
}

int main(int argc, char **argv) {
    struct header header;
    struct region region;
    require(argc > 1, "its arguments");
    arguments = argv;
    get(&header, sizeof header);
    for (get(&region, sizeof region); region.kind != END; get(&region, sizeof region)) {
        region.name[MAX_NAME - 1] = '\0';
        restore_region(&region);
    }
    header.layout.arg_start = (uintptr_t)argv[1];
    header.layout.arg_end = (uintptr_t)strchr(argv[argc - 1], '\0') + 1;
    header.layout.auxv_size = 0;
    header.layout.exe_fd = -1;
    require(!prctl(PR_SET_MM, PR_SET_MM_MAP, &header.layout, sizeof header.layout, 0L), "its heap");
    require(!close(IMAGE_FD), "its image");
#ifdef __x86_64__
    syscall(SYS_arch_prctl, ARCH_SET_FS, header.thread_pointer);
#else
    __asm__ volatile("msr tpidr_el0, %0" : : "r"(header.thread_pointer));
#endif
    header.resume();
    _exit(126);
}
