/* Without namespaces, a tracer takes the place of PID 1. It has two jobs.
 *
 * processes.c knows the tool's processes, keeps them from all others, and ends them. That is part
 * of the confinement, and judges only registers, which no other thread can change.
 *
 * The rest shows the tool the paths and addresses that it would have in namespaces. That confines
 * nothing: a tool that gets around it still meets Landlock and the supervisor.
 */

#include "../launcher.h"

#include <elf.h>
#include <limits.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

/* In a syscall's unused sixth argument, these tell the filter that the tracer has seen it. */
enum { TRANSLATED = 0x73627831, FOR_THE_SUPERVISOR = 0x73627832 };

enum { ALLOW = 1 }; /* in place of the result of a syscall */

struct thread {
    pid_t id;
    bool is_process;
    uint64_t area; /* where its address space has room for our strings, or 0 if unknown */
    size_t used_from, used_to;         /* by the syscall that it is in */
    const struct traced_syscall *call; /* until that returns */
    uint64_t arguments[6];             /* as it gave them */
};

extern const struct spec *plan;
extern const char *root; /* the directory that stands for / */

/* registers.c */

struct registers {
    struct user_regs_struct all;
};

bool get_registers(pid_t thread, struct registers *registers);
void set_registers(pid_t thread, struct registers *registers);
uint64_t *argument(struct registers *registers, int index);
uint64_t *result(struct registers *registers);
uint64_t *stack_pointer(struct registers *registers);
long syscall_number(const struct registers *registers);
void skip_syscall(pid_t thread, struct registers *registers, long value);

/* memory.c */

enum { PARENT = 4, START_OF_STACK = 28 }; /* the latter as the exec left it */

uint64_t stat_field(pid_t thread, int number);
size_t peek(pid_t thread, uint64_t address, void *data, size_t size);
bool peek_text(pid_t thread, uint64_t address, char *text);
bool poke(pid_t thread, uint64_t address, const void *data, size_t size);
void make_area(struct thread *thread);
uint64_t reserve(struct thread *thread, size_t size);

/* processes.c */

extern struct threads {
    size_t count;
    struct thread *items;
} threads;

bool is_own(pid_t id);
pid_t trace(int *status, int flags);
int signal_all(int number);
long judge(const struct traced_syscall *call, pid_t caller, const uint64_t *arguments);

/* paths.c */

struct place {
    char real[PATH_MAX];
    const struct bind *bind;  /* that it lies in, or NULL */
    const struct bind *outer; /* that its directory lies in */
    bool is_as_given;         /* the kernel would find the same from the tool's own words */
    bool is_in_a_loop;        /* of links, and so was not found */
};

/* What becomes of a link at the end of a path. A slash after it turns KEEP into FOLLOW. */
enum ending { KEEP, FOLLOW, AS_NAME };

const char *beneath(const char *path, const char *directory);
bool join(char *path, const char *first, const char *second);
bool to_virtual(char *path);
bool resolve(pid_t thread, int directory, const char *path, enum ending ending,
             struct place *place);

/* redirects.c */

void load_redirects(void);
bool redirect(char *real);
bool undo_redirect(char *real);

/* translate.c */

long on_entry(struct thread *thread, struct registers *registers);
void on_return(struct thread *thread, struct registers *registers);
