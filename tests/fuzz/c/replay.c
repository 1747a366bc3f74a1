/* Gives a target each file that is named, in place of libFuzzer. */

#include "fuzz.h"

TARGET;

int main(int count, char **paths) {
    static uint8_t data[1 << 20];
    while (*++paths) {
        FILE *file = fopen(*paths, "rb");
        LLVMFuzzerTestOneInput(data, fread(data, 1, sizeof data, file));
        fclose(file);
    }
}
