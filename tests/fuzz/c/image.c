/* Whatever an image says, restoring it writes only within the mappings that it has made. */

#include "fuzz.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/prctl.h>

enum { PAGE = 4096, PAGES = 16 };
static char arena[PAGES * PAGE] __attribute__((aligned(PAGE)));
static char *image;
static size_t image_size;

static ssize_t read_image(int fd, void *data, size_t size, off_t at) {
    if (size > image_size - at) size = image_size - at;
    return memcpy(data, image + at, size), size;
}

static void *map_in_arena(char *start, size_t size, ...) {
    if (start < arena || start > arena + sizeof arena || size > arena + sizeof arena - start)
        return MAP_FAILED;
    ASAN_UNPOISON_MEMORY_REGION(start, size);
    return start;
}

#define pread read_image
#define mmap map_in_arena
#define open(path, flags) (strlen(path) ? dup2(2, 999) : -1) /* one number: a refusal leaves it open */
#define read(...) -1
#define mremap(...) MAP_FAILED
#define madvise(...) 0
#define mprotect(...) 0
#define execve(...) -1
#define prctl(...) -1 /* so that nothing is resumed */
#define fprintf(...) 0
#define main restore
#include "sandbox/native/preload/inside/restore.c"

/* Each region is its kind, protection, first page and pages; then runs of offset, size and bytes. */
static void expand(const uint8_t *data, const uint8_t *end, FILE *stream) {
    fwrite(&(struct header){0}, sizeof(struct header), 1, stream);
    while (end - data >= 4) {
        struct region region = {data[0], data[1], false, arena + data[2] % PAGES * PAGE, data[3] * PAGE};
        struct run run = {0, 1};
        memset(region.name, 'x', MAX_NAME);
        fwrite(&region, sizeof region, 1, stream);
        for (data += 4; run.size && end - data >= 4;) {
            run = (struct run){(int16_t)(data[0] | data[1] << 8), (int16_t)(data[2] | data[3] << 8)};
            fwrite(&run, sizeof run, 1, stream);
            data += 4;
            data += fwrite(data, 1, run.size < end - data ? run.size : end - data, stream);
        }
    }
}

TARGET {
    struct region region;
    parse_region(copy_of(data, size, 1), &region);
    FILE *stream = open_memstream(&image, &image_size);
    expand(data, data + size, stream);
    fclose(stream);
    position = 0;
    ASAN_POISON_MEMORY_REGION(arena, sizeof arena);
    if (!setjmp(refused)) restore(2, (char *[]){"restore", "python", NULL});
    free(image);
    return 0;
}
