/* What the C targets share. */

#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <limits.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TARGET int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)

/* A program that refuses its input exits. Here it comes back to the target. */
static jmp_buf refused;
#define _exit(status) longjmp(refused, 1)

/* On the heap, where ASan sees each byte past its end. */
static char *copy_of(const void *data, size_t size, size_t zeros) {
    static char *last;
    free(last);
    return memcpy(last = calloc(size + zeros, 1), data, size);
}

/* Enters a new directory in TMPDIR, which the caller removes, and returns its path. */
static char *enter_directory(void) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/XXXXXX", getenv("TMPDIR"));
    assert(mkdtemp(path) && !chdir(path));
    return getcwd(NULL, 0);
}
