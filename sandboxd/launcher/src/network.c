/* The sandbox's network: only `lo`, where every address is local and the daemon listens. */

#include "launcher.h"

#include <arpa/inet.h>
#include <linux/filter.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/ioctl.h>

enum { LOOPBACK_INDEX = 1, BACKLOG = 1024 };

static int new_socket(int family, int type, int protocol) {
    return must(socket(family, type | SOCK_CLOEXEC, protocol), "socket");
}

/* `ip route add local default dev lo`. Returns an errno, or 0. */
static int route_everything_to_lo(int netlink, int family) {
    struct {
        struct nlmsghdr header;
        struct rtmsg route;
        struct rtattr key;
        int device;
    } request = {
        {sizeof request, RTM_NEWROUTE, NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE, 0, 0},
        {family, 0, 0, 0, RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, 0},
        {RTA_LENGTH(sizeof(int)), RTA_OIF},
        LOOPBACK_INDEX,
    };
    struct {
        struct nlmsghdr header;
        struct nlmsgerr status;
    } reply;
    must(send(netlink, &request, sizeof request, 0), "adding a route");
    must(recv(netlink, &reply, sizeof reply, 0), "adding a route");
    return -reply.status.error;
}

/* A connection to a port with no listener is reset at once. The reset names its destination. */
static int watch_resets(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LDX | BPF_B | BPF_MSH, 0), /* X = the length of the IP header */
        BPF_STMT(BPF_LD | BPF_B | BPF_IND, 13), /* A = the TCP flags */
        BPF_JUMP(BPF_JMP | BPF_JSET, 4, 0, 1),  /* is RST set? */
        BPF_STMT(BPF_RET, 128),                 /* keep the headers */
        BPF_STMT(BPF_RET, 0),                   /* drop */
    };
    struct sock_fprog program = {sizeof code / sizeof *code, code};
    int raw = new_socket(AF_INET, SOCK_RAW, IPPROTO_TCP);
    must(setsockopt(raw, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program), "setsockopt");
    return raw;
}

static int listen_on(uint16_t port, bool has_ipv6) {
    /* With its address all zero, this also serves as a sockaddr_in. */
    struct sockaddr_in6 any = {.sin6_family = has_ipv6 ? AF_INET6 : AF_INET,
                               .sin6_port = htons(port)};
    int listener = new_socket(any.sin6_family, SOCK_STREAM, 0), no = 0;
    if (has_ipv6)
        must(setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no), "setsockopt");
    must(bind(listener, (struct sockaddr *)&any, sizeof any), "bind");
    must(listen(listener, BACKLOG), "listen");
    return listener;
}

/* Fills `fds` with the DNS socket, the refusals socket and a listener for each port. */
size_t open_listeners(const uint16_t *ports, size_t count, int *fds) {
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct sockaddr_in resolver = {AF_INET, htons(53), {inet_addr("127.0.0.53")}, {0}};
    if (count + 2 > MAX_FDS) fail(EMFILE, "the network allow-list", "it has too many ports");
    fds[0] = new_socket(AF_INET, SOCK_DGRAM, 0);
    must(ioctl(fds[0], SIOCSIFFLAGS, &up), "bringing up lo");
    int netlink = new_socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    if ((errno = route_everything_to_lo(netlink, AF_INET))) must(-1, "adding a route");
    bool has_ipv6 = count && !route_everything_to_lo(netlink, AF_INET6);
    close(netlink);
    must(bind(fds[0], (struct sockaddr *)&resolver, sizeof resolver), "bind");
    fds[1] = watch_resets();
    for (size_t index = 0; index < count; index++)
        fds[2 + index] = listen_on(ports[index], has_ipv6);
    return count + 2;
}
