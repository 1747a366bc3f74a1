/* Packets to and from the daemon, and how a failure is reported. */

#include "launcher.h"

#include <sys/mman.h>

int control = -1;

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(MAX_FDS * sizeof(int))];
};

/* It is no error if the daemon has lost interest: the end of `control` says that too. */
void tell(int channel, const char *text, const int *fds, size_t count) {
    struct iovec data = {(char *)text, strlen(text)};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    union rights rights = {.header = {.cmsg_len = CMSG_LEN(count * sizeof(int)),
                                      .cmsg_level = SOL_SOCKET,
                                      .cmsg_type = SCM_RIGHTS}};
    if (count) {
        memcpy(CMSG_DATA(&rights.header), fds, count * sizeof(int));
        message.msg_control = &rights;
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    }
    if (sendmsg(channel, &message, MSG_NOSIGNAL) < 0 && count) _exit(1);
}

void receive(int channel, struct packet *packet, int flags) {
    union rights rights;
    struct iovec data = {packet->text, MAX_PACKET};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    do packet->size = recvmsg(channel, &message, flags | MSG_CMSG_CLOEXEC);
    while (packet->size < 0 && errno == EINTR);
    if (packet->size < 0 && errno != EAGAIN) packet->size = 0;
    packet->text[packet->size > 0 ? packet->size : 0] = '\0';
    packet->count = 0;
    if (packet->size > 0 && message.msg_controllen) {
        packet->count = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(packet->fds, CMSG_DATA(&rights.header), packet->count * sizeof(int));
    }
}

void close_fds(const struct packet *packet) {
    for (size_t index = 0; index < packet->count; index++) close(packet->fds[index]);
}

static void *map(int fd, size_t size, int flags) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | flags, fd, 0);
    must(memory == MAP_FAILED ? -1 : 0, "mmap");
    return memory;
}

/* The packet's text is its size, and its first descriptor a memfd. */
struct bytes map_payload(const struct packet *packet) {
    size_t size = strtoul(packet->text, NULL, 10);
    return (struct bytes){map(packet->count ? packet->fds[PAYLOAD] : -1, size, 0), size};
}

/* For use under the tool's filter, which may deny what malloc needs. */
void *map_memory(size_t size) { return map(-1, size, MAP_ANONYMOUS); }

void tell_error(int code, const char *what, const char *cause) {
    char text[MAX_PACKET];
    snprintf(text, sizeof text, "error %d %.3000s: %s", code, what, cause);
    tell(control, text, NULL, 0);
}

/* No failure leads on to the tool. */
_Noreturn void fail(int code, const char *what, const char *cause) {
    tell_error(code, what, cause);
    _exit(1);
}

long must(long result, const char *what) {
    if (result < 0) fail(errno, what, strerror(errno));
    return result;
}
