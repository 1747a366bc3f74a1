/* A packet with descriptors, and a command's payload, arrive as they were sent. */

#include "fuzz.h"

#include <sys/mman.h>

#include "launcher/src/tool.c"

void block_signals(bool blocked) {}
void close_all_but(int lowest, int one, int other) {}
pid_t clone_process(unsigned long flags) { abort(); }
void supervise(pid_t tool, const struct reaper *reaper) { abort(); }

static void check_packet(const char *text, size_t count) {
    static struct packet packet;
    int ends[2], fds[MAX_FDS];
    assert(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    for (size_t index = 0; index < count; index++) fds[index] = 2;
    tell(ends[0], text, fds, count);
    receive(ends[1], &packet, MSG_DONTWAIT);
    assert(!strncmp(packet.text, text, MAX_PACKET) && packet.count == count);
    close_fds(&packet);
    close(ends[0]), close(ends[1]);
}

/* The first byte chooses argc. A directory and the words follow. */
TARGET {
    if (size < 2) return 0;
    char *directory = copy_of(data + 1, size - 1, 2), *end = directory + size + 1, *payload;
    char *first = directory + strlen(directory) + 1;
    size_t words = 0, length;
    if (*directory) check_packet(directory, data[0] % (MAX_FDS + 1));
    for (char *word = first; word < end; word += strlen(word) + 1) words++;
    size_t argc = data[0] % (words + 1);
    FILE *stream = open_memstream(&payload, &length);
    fprintf(stream, "%s%c%zu%c", directory, 0, argc, 0);
    fwrite(first, 1, end - first, stream);
    fclose(stream);

    struct command command = decode_command((struct bytes){payload, length});
    for (size_t index = 0; index < words; index++, first += strlen(first) + 1)
        assert(!strcmp(first, index < argc ? command.argv[index] : command.environment[index - argc]));
    assert(!command.argv[argc] && !command.environment[words - argc]);
    munmap(command.argv, (length + 2) * sizeof(char *));
    free(payload);
    return 0;
}
