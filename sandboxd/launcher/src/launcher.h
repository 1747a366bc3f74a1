/* The launcher builds sandboxes, and is their PID 1. It decides nothing: it carries out a spec.
 *
 * ../protocol.py describes its packets, and ../spec.py the spec. Start reading at confine.c.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LIST(type) struct { size_t count; type *items; }
#define EACH(item, list) \
    for (__auto_type item = (list).items; item < (list).items + (list).count; item++)

/* packets.c */

enum { MAX_FDS = 128, MAX_PACKET = 4096 };

struct packet {
    char text[MAX_PACKET + 1];
    ssize_t size; /* 0 once the other end has closed, and -1 if none was waiting */
    size_t count;
    int fds[MAX_FDS];
};

struct bytes {
    char *data;
    size_t size;
};

extern int control; /* the daemon's socket, to which a failure is reported */

void tell(int channel, const char *text, const int *fds, size_t count);
void receive(int channel, struct packet *packet, int flags);
void close_fds(const struct packet *packet);
struct bytes map_payload(const struct packet *packet);
void *map_memory(size_t size);
void tell_error(int code, const char *what, const char *cause);
_Noreturn void fail(int code, const char *what, const char *cause);
long must(long result, const char *what);

/* spec.c */

struct ids {
    unsigned uid, gid, host_uid, host_gid;
};

struct file {
    char *path;
    mode_t mode;
    struct bytes content;
};

struct link {
    char *path, *destination;
};

struct bind {
    char *target, *source, *overlay;
    enum { HOST, BLANK, SAME } origin;
    uint64_t attributes; /* MOUNT_ATTR_* */
    bool has_identity, has_owner;
    uint64_t device, inode;
    unsigned owner_uid, owner_gid;
    int idmap, tree; /* descriptors, filled in on the way */
};

struct rule {
    char *path;
    uint64_t rights; /* LANDLOCK_ACCESS_FS_* */
};

struct limit {
    int resource;
    struct rlimit value;
};

/* For the tracer. sandbox/landlock/filters.py says what each means. */
struct traced_syscall {
    long number;
    int argument, flags;
    enum {
        PATH, NAME, CHDIR, LOOK, ACCESS, OPEN, EXEC, READLINK, GETCWD, ADDRESS, RECVMSG, IP_OPTION,
        FORK, KILL, PROCESS_OR_GROUP, PROCESS, WHICH_AND_WHO
    } kind;
    bool has_directory, follows_if_set;
    uint64_t mask;
};

struct spec {
    struct ids user;
    bool is_supervised;
    char *tmpfs_options;
    uint64_t landlock_handled, landlock_network, landlock_scoped;
    struct bytes filter;
    LIST(char *) directories;
    LIST(struct file) files;
    LIST(struct link) links;
    LIST(struct bind) binds;
    LIST(struct rule) rules;
    LIST(uint16_t) ports;
    LIST(struct limit) limits;
    LIST(struct traced_syscall) traced; /* these four only without namespaces */
    struct bytes second_filter;
    bool hides_files;
    size_t max_threads;
};

struct spec decode_spec(struct bytes payload);
void free_spec(struct spec *spec);

/* serve.c */

/* The descriptors that come with a spec. A process joins a cgroup by writing 0 to its one. */
enum { PAYLOAD, CONTROL, START, STDIN, STDOUT, STDERR, FIRST_CGROUP };

pid_t clone_process(unsigned long flags);
_Noreturn void serve(int daemon);

/* confine.c */

void confine(struct spec *spec, const struct packet *request, struct packet *ready);
int load_filter(struct bytes program, bool is_supervised);
void add_filter(struct bytes program);
void restrict_to(int ruleset);
void apply_landlock(const struct spec *spec);
void apply_limits(const struct spec *spec, const struct packet *request);

/* identity.c */

bool write_file(const char *path, const char *text);
bool map_user(const char *process, struct ids user);
int open_idmap(unsigned owner_uid, unsigned owner_gid, unsigned host_uid, unsigned host_gid);
void become(struct ids user);
void drop_capabilities(void);
void drop_privileges(void);

/* filesystem.c */

int open_path(const char *path);
void copy_host_trees(struct spec *spec);
void make_mount_points(const struct spec *spec);
void build_root(struct spec *spec);

/* network.c */

size_t open_listeners(const uint16_t *ports, size_t count, int *fds);

/* init.c */

/* How the process that outlasts all others waits for them, and signals them. */
struct reaper {
    pid_t self, (*wait)(int *status, int flags);
    int (*signal_all)(int number);
};

extern const struct reaper pid_1;

void block_signals(bool blocked);
void close_all_but(int lowest, int one, int other);
_Noreturn void supervise(pid_t tool, const struct reaper *reaper);

/* tool.c */

_Noreturn void run_tool(int start);

/* container.c */

_Noreturn void serve_container(const char *socket_path);

/* tracer/start.c */

_Noreturn void start_traced(const char *directory);
