/* Changes a syscall's arguments on its way in, and its results on the way out. */

#include "tracer.h"

#include <arpa/inet.h>
#include <stddef.h>
#include <sys/un.h>

#define DNS_NAME "\0sandboxd-dns" /* how the supervisor's stand-ins for UDP sockets begin */

enum { READ_ONLY = 1 | 4 }; /* MOUNT_ATTR_RDONLY, and NODEV, which a device lacks */
enum { WRITE_FLAGS = O_ACCMODE | O_CREAT | O_TRUNC | O_PATH }; /* as in policy/syscalls.py */
enum { MAX_WORDS = 24 << 10, SCRIPT_LINE = 256 };

/* New strings and vectors for one syscall. An address in it is an offset until it is placed. */
static struct {
    char data[8 * MAX_WORDS + 4 * PATH_MAX] __attribute__((aligned(8)));
    size_t size, pointers; /* that many words at its start point into it, if they are small */
    bool is_argument[6];
} draft;

static size_t add(const char *text) {
    size_t offset = draft.size;
    draft.size = stpcpy(draft.data + offset, text) + 1 - draft.data;
    return offset;
}

static void point(struct registers *registers, int index, size_t offset) {
    *argument(registers, index) = offset;
    draft.is_argument[index] = true;
}

static bool place_draft(struct thread *thread, struct registers *registers) {
    uint64_t address = reserve(thread, draft.size), *words = (uint64_t *)draft.data;
    for (size_t index = 0; index < draft.pointers; index++) words[index] += address;
    for (int index = 0; index < 6; index++)
        if (draft.is_argument[index]) *argument(registers, index) += address;
    return poke(thread->id, address, draft.data, draft.size);
}

static bool is_same_file(const char *path, const char *real, bool follow) {
    struct stat one, other;
    int flags = follow ? 0 : AT_SYMLINK_NOFOLLOW;
    return *path == '/' && !fstatat(AT_FDCWD, path, &one, flags) &&
           !fstatat(AT_FDCWD, real, &other, flags) && one.st_ino == other.st_ino &&
           one.st_dev == other.st_dev;
}

/* Such a syscall is never the supervisor's, but for what it names. */
static bool only_reads(const struct thread *thread) {
    const struct traced_syscall *call = thread->call;
    if (call->kind == OPEN) return !(thread->arguments[call->flags] & WRITE_FLAGS);
    return call->kind == LOOK || call->kind == ACCESS || call->kind == READLINK;
}

static bool changes_a_file(const struct thread *thread) {
    const struct traced_syscall *call = thread->call;
    return call->kind == OPEN ? thread->arguments[call->flags] & WRITE_FLAGS & ~O_PATH
                              : call->kind == PATH || call->kind == NAME;
}

static bool is_read_only(const struct place *place) {
    uint64_t attributes = place->bind ? place->bind->attributes : READ_ONLY;
    bool is_proc = !strncmp(place->real, "/proc/", 6);
    return (attributes & READ_ONLY) == READ_ONLY && !is_proc && !access(place->real, F_OK);
}

/* The kernel would look for a script's interpreter among the machine's paths. */
static bool run_script(struct thread *thread, struct registers *registers, const char *given,
                       const struct place *script) {
    static struct place found;
    char line[SCRIPT_LINE + 1] = "";
    int at = thread->call->argument,
        fd = access(script->real, X_OK) ? -1 : open(script->real, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    read(fd, line, SCRIPT_LINE);
    close(fd);
    if (strncmp(line, "#!", 2) || !strchr(line, '\n')) return false;
    for (char *end = strchr(line, '\n'); strchr("\n \t", *end); end--) *end = '\0';
    char *option = line + 2 + strspn(line + 2, " \t"), *interpreter = strsep(&option, " \t");
    if (!resolve(thread->id, AT_FDCWD, interpreter, FOLLOW, &found)) return false;
    bool is_usual = is_same_file(interpreter, found.real, true);
    if (is_usual && (script->is_as_given || is_same_file(given, script->real, true))) return false;

    uint64_t *words = (uint64_t *)draft.data, *old = words + (option ? 2 : 1);
    size_t count = 0, have = 0;
    for (size_t more = 1; more && have < MAX_WORDS - 515 && count == have; have += more) {
        more = peek(thread->id, thread->arguments[at + 1] + 8 * have, old + have, 4096) / 8;
        while (count < have + more && old[count]) count++;
    }
    if (!count || count == have) return false;
    draft.pointers = old - words + 1;
    draft.size = (char *)(old + count + 1) - draft.data;
    words[0] = add(interpreter);
    if (option) words[1] = add(option + strspn(option, " \t"));
    *old = add(given);
    point(registers, at, add(is_usual ? interpreter : found.real));
    point(registers, at + 1, 0);
    return true;
}

/* Each of a syscall's paths has an entry in the plan. */
static long translate_paths(struct thread *thread, struct registers *registers) {
    static struct place places[2];
    const struct traced_syscall *end = plan->traced.items + plan->traced.count;
    char given[PATH_MAX];
    size_t count = 0;
    load_redirects();
    bool is_special = false; /* its meaning depends on who asks */
    for (const struct traced_syscall *call = thread->call;
         call < end && call->number == thread->call->number; call++) {
        struct place *place = &places[count];
        int directory = call->has_directory ? (int)thread->arguments[call->argument - 1] : AT_FDCWD;
        bool follow = !!(thread->arguments[call->flags] & call->mask) == call->follows_if_set;
        if (!peek_text(thread->id, thread->arguments[call->argument], given)) continue;
        bool has_slash = *given && strchr(given, '\0')[-1] == '/';
        bool creates = call->kind == OPEN && thread->arguments[call->flags] & O_CREAT;
        bool is_name = call->kind == NAME || (creates && has_slash);
        if (!resolve(thread->id, directory, given, is_name ? AS_NAME : follow, place)) {
            if (place->is_in_a_loop) return -ELOOP;
            continue;
        }
        if (changes_a_file(thread)) undo_redirect(place->real); /* the supervisor finds the copy */
        is_special |= !strncmp(place->real, "/proc/", 6) || !strncmp(place->real, "/dev/pts/", 9);
        count += !!strncmp(place->real, "/proc/", 6);
        if (call->kind == ACCESS && thread->arguments[call->argument + 1] & W_OK &&
            is_read_only(place))
            return -EROFS;
        if (call->kind == EXEC && run_script(thread, registers, given, place)) break;
        /* A program is named after its path, so that stays if it can. */
        if (call->kind == EXEC && is_same_file(given, place->real, true)) break;
        if (place->is_as_given || !strcmp(given, place->real)) continue;
        /* A changed argument must be put back, which takes a second stop. */
        if (only_reads(thread) && !is_special) {
            struct stat found;
            if (lstat(place->real, &found) && errno == ENOENT) return -ENOENT;
            if (is_same_file(given, place->real, follow)) continue;
        }
        point(registers, call->argument, add(place->real));
    }
    /* As between mounts. `mv` then copies, which Landlock would not have it do. */
    if (count == 2 && places[0].bind != places[1].bind)
        return places[0].bind == places[1].outer ? -EBUSY : -EXDEV;
    bool is_for_the_supervisor = thread->call->kind == OPEN && (is_special || plan->hides_files);
    if (is_for_the_supervisor || !only_reads(thread))
        *argument(registers, 5) = is_for_the_supervisor ? FOR_THE_SUPERVISOR : TRANSLATED;
    else if (!draft.size && thread->call->kind != READLINK)
        thread->call = NULL;
    return !draft.size || place_draft(thread, registers) ? ALLOW : -ENOMEM;
}

/* Returns ALLOW, or what the syscall must return. It clears `call` unless the return matters. */
long on_entry(struct thread *thread, struct registers *registers) {
    struct msghdr message = {0};
    long verdict = ALLOW;
    switch (thread->call->kind) {
        case PATH:
        case NAME:
        case CHDIR:
        case LOOK:
        case ACCESS:
        case OPEN:
        case EXEC:
        case READLINK:
            memset(&draft.size, 0, sizeof draft - offsetof(__typeof__(draft), size));
            if ((verdict = translate_paths(thread, registers)) == ALLOW && thread->call)
                set_registers(thread->id, registers);
            break;
        case RECVMSG:
            peek(thread->id, thread->arguments[1], &message, sizeof message);
            if (!message.msg_name) thread->call = NULL;
            break;
        case GETCWD:
        case ADDRESS:
        case IP_OPTION:
        case FORK:
            break;
        default:
            thread->call = NULL;
    }
    return verdict;
}

static long rename_result(pid_t thread, uint64_t buffer, size_t room, long size, bool has_nul) {
    char path[PATH_MAX] = "";
    load_redirects();
    if (!has_nul && (size_t)size == room) return size; /* cut short, so it will ask again */
    if (size <= 0 || size >= PATH_MAX || !peek(thread, buffer, path, size) || !to_virtual(path))
        return size;
    if ((size_t)(size = strlen(path) + has_nul) > room && has_nul) return -ERANGE;
    size = (size_t)size < room ? size : (long)room;
    return poke(thread, buffer, path, size) ? size : -EFAULT;
}

/* A resolver takes only an answer that comes from its name server. */
static void rename_address(pid_t thread, uint64_t address, uint64_t size) {
    struct sockaddr_in server = {AF_INET, htons(53), {inet_addr("127.0.0.53")}, {0}};
    struct sockaddr_un found = {0};
    socklen_t length = 0;
    peek(thread, size, &length, sizeof length);
    if (length >= sizeof server) peek(thread, address, &found, sizeof server);
    if (found.sun_family != AF_UNIX || memcmp(found.sun_path, DNS_NAME, sizeof DNS_NAME - 1))
        return;
    poke(thread, address, &server, sizeof server);
    poke(thread, size, &(socklen_t){sizeof server}, sizeof length);
}

void on_return(struct thread *thread, struct registers *registers) {
    const uint64_t *given = thread->arguments + thread->call->argument;
    long value = *result(registers);
    struct msghdr message = {0};
    switch (thread->call->kind) {
        case READLINK:
            value = rename_result(thread->id, given[1], given[2], value, false);
            break;
        case GETCWD:
            value = rename_result(thread->id, given[0], given[1], value, true);
            break;
        case ADDRESS:
            if (value >= 0) rename_address(thread->id, given[0], given[1]);
            break;
        case RECVMSG:
            if (value >= 0 && peek(thread->id, *given, &message, sizeof message))
                rename_address(thread->id, (uint64_t)message.msg_name,
                               *given + offsetof(struct msghdr, msg_namelen));
            break;
        case IP_OPTION: /* on such a stand-in */
            if (value == -EOPNOTSUPP) value = 0;
            break;
        default:
            break;
    }
    /* A syscall must leave these as they were. */
    for (int index = 0; index < 6; index++) *argument(registers, index) = thread->arguments[index];
    *result(registers) = value;
    set_registers(thread->id, registers);
}
