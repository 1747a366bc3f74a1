/* A memory image of a process with one thread and no open files: a header, then regions.
 *
 * dump.c writes one in a sandbox, and restore.c resumes it in others. Neither confines anything.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { IMAGE_FD = 3, MAX_NAME = 1024 };

struct header {
    struct prctl_mm_map layout; /* where the kernel takes the heap and the stack to be */
    void *thread_pointer;
    void (*resume)(void);
};

/* Followed by its runs, and a run of no bytes. */
struct region {
    enum { END, ANONYMOUS, STACK, PRIVATE_FILE, SHARED_FILE, VDSO } kind;
    int protection;
    bool wipe_on_fork;
    char *start;
    size_t size;
    uint64_t offset, inode;
    char name[MAX_NAME];
};

/* Bytes that differ from what mapping the region gives. They follow. */
struct run {
    size_t offset, size;
};

/* Reads a line of /proc/self/maps. A kind of END is a mapping that no process can change. */
static inline bool parse_region(const char *line, struct region *region) {
    unsigned long start, end;
    char mode[5];
    *region = (struct region){0};
    if (sscanf(line, "%lx-%lx %4s %lx %*s %lu%*[ ]%1023[^\n]", &start, &end, mode, &region->offset,
               &region->inode, region->name) < 5)
        return false;
    region->start = (char *)start;
    region->size = end - start;
    region->protection = (mode[0] == 'r' ? PROT_READ : 0) | (mode[1] == 'w' ? PROT_WRITE : 0) |
                         (mode[2] == 'x' ? PROT_EXEC : 0);
    if (!strcmp(region->name, "[vsyscall]"))
        region->kind = END;
    else if (!strncmp(region->name, "[v", 2))
        region->kind = VDSO; /* or its data, [vvar] */
    else if (!strcmp(region->name, "[stack]"))
        region->kind = STACK;
    else if (!region->inode)
        region->kind = ANONYMOUS;
    else
        region->kind = mode[3] == 's' ? SHARED_FILE : PRIVATE_FILE;
    return true;
}

/* Returns the text, or NULL if it does not fit. */
static inline char *read_file(const char *path, char *text, size_t room) {
    int fd = open(path, O_RDONLY);
    size_t size = 0;
    ssize_t more;
    while ((more = read(fd, text + size, room - 1 - size)) > 0) size += more;
    close(fd);
    text[size] = '\0';
    return more < 0 || size == room - 1 ? NULL : text;
}
